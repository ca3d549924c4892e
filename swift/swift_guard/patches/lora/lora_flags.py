from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import TRAINER, Model, Original, Trainer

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


@PATCH.wraps(f'{TRAINER}.prepare_model')
def say_what_is_ignored(original: Original[None], self: Trainer) -> None:
    if not _PASSES_ONLY_ITS_CONFIG.match():
        return original(self)
    args = self.args
    ignored = [f'--lora_dropout {args.lora_dropout}'] if args.lora_dropout else []
    ignored += ['--use_rslora true'] if args.use_rslora else []
    if args.tuner_type != 'full' and ignored and settings.LORA_FLAGS.get() == 'warn' and is_rank_zero():
        harm = ' PEFT will load the adapter at another strength than it was trained with.' if args.use_rslora else ''
        logger.warning(f'Upstream ignores {" and ".join(ignored)}.{harm} Set SWIFT_GUARD_LORA_FLAGS=apply to fix that.')
    original(self)
