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
from swift_guard.speed.balance import limits as balance_limits
from swift_guard.speed.keep_activations import limits as keep_limits
from swift_guard.speed.reference import limits as reference_limits
from swift_guard.speed.share_prefix import admission
from swift_guard.upstream import Arguments, Config, Trainer


def _balancing(trainer: Trainer, args: Arguments) -> str | None:
    return balance_limits.obstacle(args, trainer.config) or balance_limits.model_obstacle(trainer)


def _lean_head(trainer: Trainer, args: Arguments) -> str | None:
    from swift_guard.speed.lean_head import deferred_logits

    last_chunk = trainer.unwrapped_models[-1]
    language_model = getattr(last_chunk, 'language_model', last_chunk)
    if not language_model.post_process:  # the stage that has the head gives the answer
        return None
    return deferred_logits.model_obstacle(language_model)


def _precomputed_reference(trainer: Trainer, args: Arguments) -> str | None:
    return reference_limits.obstacle(args)


def _config_with_native_flags(trainer: Trainer, args: Arguments) -> Config:
    """Return the real job's config. The model was built without the flags that need native kernels."""
    config = copy.copy(trainer.config)
    config.apply_rope_fusion = config.apply_rope_fusion or args.apply_rope_fusion
    config.tp_comm_overlap = args.tp_comm_overlap
    config.fp8 = args.fp8_format
    config.fp8_recipe = args.fp8_recipe
    return config


def _shared_prefixes(trainer: Trainer, args: Arguments) -> str | None:
    reason = prefixes.obstacle_in_flags(args, _config_with_native_flags(trainer, args))
    return reason or admission.obstacle_on_this_rank(trainer)


def _kept_activations(trainer: Trainer, args: Arguments) -> str | None:
    reason = keep_limits.obstacle(args, _config_with_native_flags(trainer, args))
    if not reason and settings.KEEP_ACTIVATIONS.get() in ('', 'auto'):  # without a size, `auto` is modelled
        reason = keep_limits.obstacle_to_auto(args)
    blocks = [model.decoder for model in admission.language_models(trainer.unwrapped_models)]
    return reason or keep_limits.model_obstacle(trainer, blocks)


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
