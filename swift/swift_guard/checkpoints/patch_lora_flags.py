"""lora-flags: warn that `--lora_dropout` and `--use_rslora` are ignored, or apply them on request.

Upstream: mcore-bridge's `LoraParallelLinear.__init__` expects both options as keyword arguments. From 0.19 on, PEFT
passes only its config object, so the layer uses its defaults: no dropout and no rsLoRA.

Problem: the saved adapter's config still lists both options. With rsLoRA, PEFT then scales the adapter by
alpha / sqrt(rank), although it was trained with alpha / rank. The loaded model differs from the trained one.

Fix: warn by default, because applying the options would change the results of existing jobs. With
SWIFT_GUARD_LORA_FLAGS=apply, pass both options from the config to the layer.
"""

from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.log import logger
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Arguments, Model, Original, Trainer

PATCH = Patch(
    group='results',
    fault="Megatron's LoRA layers ignore `--lora_dropout` and `--use_rslora`, but the saved adapter lists both. So "
    'PEFT loads an rsLoRA adapter with another scale than it was trained with. This patch warns, and applies both '
    'flags with `SWIFT_GUARD_LORA_FLAGS=apply`.',
    retire_when="mcore-bridge reads both options from PEFT's config.",
    changes_numbers='With `SWIFT_GUARD_LORA_FLAGS=apply`, LoRA gets its dropout and its rsLoRA scale.',
    tuned_by=(settings.LORA_FLAGS,),
    versions=Versions('mcore-bridge', '1.0', '1.8'),
    fault_in={'mcore_bridge.tuners.lora:LoraParallelLinear': '__init__'},
)

# Earlier releases pass each option to the layer by name, and the layer uses them.
_PEFT_THAT_PASSES_ONLY_CONFIG = Versions('peft', '0.19')


@PATCH.wraps('mcore_bridge.tuners.lora:LoraParallelLinear.__init__')
def pass_options_from_config(original: Original[None], self: Model, *args: object, **kwargs: Any) -> None:
    lora_config = kwargs.get('config')
    if settings.LORA_FLAGS.get() == 'apply' and lora_config:
        kwargs.update(lora_dropout=lora_config.lora_dropout, use_rslora=lora_config.use_rslora)
    original(self, *args, **kwargs)


@PATCH.wraps(f'{TRAINER}.prepare_model')
def warn_before_building_model(original: Original[None], self: Trainer) -> None:
    flags_are_ignored = _PEFT_THAT_PASSES_ONLY_CONFIG.match() and settings.LORA_FLAGS.get() == 'warn'
    if flags_are_ignored and self.args.tuner_type != 'full' and is_rank_zero():
        _warn_of_ignored_flags(self.args)
    original(self)


def _warn_of_ignored_flags(args: Arguments) -> None:
    """Log one warning that names the ignored flags, if this job uses any."""
    ignored = []
    consequence = ''
    # `--lora_dropout` is 0.05 by default. A user who never set it has nothing to correct.
    if args.lora_dropout and 'lora_dropout' in given.flags:
        ignored.append(f'--lora_dropout {args.lora_dropout}')
    # A loaded adapter can turn rsLoRA on too, and its scale is then wrong whether or not the command names the flag.
    if args.use_rslora:
        ignored.append('--use_rslora true')
        consequence = ' PEFT will load the adapter with another scale than it was trained with.'
    if ignored:
        logger.warning(
            f"Megatron's LoRA layers ignore {' and '.join(ignored)}.{consequence} Set SWIFT_GUARD_LORA_FLAGS=apply to "
            'make the layers use these flags, which changes the training results.'
        )
