from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.log import logger
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Arguments, Model, Original, Trainer

PATCH = Patch(
    group='results',
    fault="Megatron's LoRA layers ignore `--lora_dropout` and `--use_rslora`, yet the saved adapter claims both, so "
    'PEFT loads an rsLoRA adapter at another strength than it was trained with. This fix warns, and applies them '
    'with `SWIFT_GUARD_LORA_FLAGS=apply`.',
    retire_when="mcore-bridge reads them from PEFT's config.",
    changes_numbers='With `SWIFT_GUARD_LORA_FLAGS=apply`, LoRA gets its dropout and its rsLoRA scale.',
    tuned_by=(settings.LORA_FLAGS,),
    versions=Versions('mcore-bridge', '1.0', '1.8'),
    fault_in={'mcore_bridge.tuners.lora:LoraParallelLinear': '__init__'},
)
# Earlier releases pass each option to the layer by name, and the layer uses them.
_PASSES_ONLY_ITS_CONFIG = Versions('peft', '0.19')


@PATCH.wraps('mcore_bridge.tuners.lora:LoraParallelLinear.__init__')
def read_the_config(original: Original[None], self: Model, *args: object, **kwargs: Any) -> None:
    if settings.LORA_FLAGS.get() == 'apply' and (config := kwargs.get('config')):
        kwargs.update(lora_dropout=config.lora_dropout, use_rslora=config.use_rslora)
    original(self, *args, **kwargs)


def _warn_of_ignored_flags(args: Arguments) -> None:
    ignored = []
    consequence = ''
    # `--lora_dropout` is 0.05 by default. A user who never set it has nothing to correct.
    if args.lora_dropout and 'lora_dropout' in given.flags:
        ignored.append(f'--lora_dropout {args.lora_dropout}')
    # A loaded adapter can turn rsLoRA on too, and its scale is then wrong whether or not the command names the flag.
    if args.use_rslora:
        ignored.append('--use_rslora true')
        consequence = ' PEFT will load the adapter at another strength than it was trained with.'
    if ignored:
        logger.warning(
            f'Upstream ignores {" and ".join(ignored)}.{consequence} Set SWIFT_GUARD_LORA_FLAGS=apply to fix that.'
        )


@PATCH.wraps(f'{TRAINER}.prepare_model')
def say_what_is_ignored(original: Original[None], self: Trainer) -> None:
    flags_are_ignored = _PASSES_ONLY_ITS_CONFIG.match() and settings.LORA_FLAGS.get() == 'warn'
    if flags_are_ignored and self.args.tuner_type != 'full' and is_rank_zero():
        _warn_of_ignored_flags(self.args)
    original(self)
