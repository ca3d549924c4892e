"""Find out why a speed option cannot act in a built stage, by the rules that the option itself applies in a job.

Each reason completes the sentence "SWIFT_GUARD_X has no effect: ...".
"""

import copy
from collections.abc import Callable
from typing import Any

from swift_guard import settings
from swift_guard.common import prefixes
from swift_guard.patches import PATCHES
from swift_guard.patching import status
from swift_guard.speed import patch_precompute_reference
from swift_guard.speed.balance import limits
from swift_guard.upstream import Arguments, Trainer


def _balancing(trainer: Trainer, args: Arguments) -> str | None:
    return limits.obstacle(args, trainer.config) or limits.model_obstacle(trainer)


def _lean_head(trainer: Trainer, args: Arguments) -> str | None:
    from swift_guard.speed.lean_head import deferred_logits

    last_chunk = trainer.unwrapped_models[-1]
    language_model = getattr(last_chunk, 'language_model', last_chunk)
    if not language_model.post_process:  # the stage that has the head gives the answer
        return None
    return deferred_logits.model_obstacle(language_model)


def _precomputed_reference(trainer: Trainer, args: Arguments) -> str | None:
    return patch_precompute_reference._obstacle_in_flags(args)


def _shared_prefixes(trainer: Trainer, args: Arguments) -> str | None:
    # The model was built without this flag, because it needs a native kernel.
    config = copy.copy(trainer.config)
    config.apply_rope_fusion = config.apply_rope_fusion or args.apply_rope_fusion
    return prefixes.obstacle_in_flags(args, config)


def _kept_activations(trainer: Trainer, args: Arguments) -> str | None:
    if args.recompute_granularity != 'full':
        return 'the job does not use --recompute_granularity full'
    return None


_RULES: dict[settings.Setting[Any], Callable[[Trainer, Arguments], str | None]] = {
    settings.BALANCE: _balancing,
    settings.LEAN_HEAD: _lean_head,
    settings.PRECOMPUTE_REFERENCE: _precomputed_reference,
    settings.SHARE_PREFIX: _shared_prefixes,
    settings.KEEP_ACTIVATIONS: _kept_activations,
}
SPEED_OPTIONS = tuple(_RULES)  # in the order of the report


def _why_patch_is_off(option: settings.Setting[Any]) -> str | None:
    """Return why the option's patch stays off even if the option is set, or None."""
    for patch in PATCHES:
        if not patch.setting or patch.setting[0] is not option:
            continue
        if patch.named_in_disable():
            return f'{settings.DISABLE.name} turns off the patch {patch.name}'
        if not patch.has_fault() or status.incompatibility(patch):
            return f'the patch {patch.name} is not compatible with the installed releases'
    return None


def find(trainer: Trainer, args: Arguments) -> dict[str, str]:
    """Return the reason for each speed option that cannot act, by the name of its variable.

    Unlike `trainer.args`, `args` includes the flags that need native kernels.
    """
    reasons = {}
    for option, rule in _RULES.items():
        reason = _why_patch_is_off(option) or rule(trainer, args)
        if reason:
            reasons[option.name] = reason
    return reasons
