import contextlib
import re

from swift_guard.cluster.barrier import gathered
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import given
from swift_guard.flags import effects, name_lists
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import TRAINER, Arguments, Model, Original, T, Trainer, later_flag, mpu

PATCH = Patch(
    group='convenience',
    fault='Many flags are accepted and then ignored, always or in some jobs. This fix names each one that a command '
    'sets. [Flags](flags.md) lists them.',
    requires={'given-flags': 'it notes which flags the command names'},
    retire_when='ms-swift honours or rejects them.',
    needs={'mcore_bridge': 'ModelConfig', 'megatron.core.optimizer': 'OptimizerConfig'},
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def warn(original: Original[None], self: Arguments) -> None:
    original(self)
    if is_rank_zero():
        _warn_of_ignored_flags(self)


@PATCH.observer
def _warn_of_ignored_flags(args: Arguments) -> None:
    if not later_flag(args, 'skip_megatron_init'):
        for warning in effects.warnings(given.not_default, args):
            logger.warning(warning)


@PATCH.observer
def _find_unmatched_names(args: Arguments, models: list[Model], found: set[tuple[str, str]]) -> None:
    with contextlib.suppress(re.error):  # upstream reports an invalid pattern
        found.update(name_lists.unmatched(args, given.not_default, models))


@PATCH.wraps(f'{TRAINER}._prepare_peft_model')
def warn_of_names_that_match_nothing(original: Original[T], self: Trainer, models: list[Model]) -> T:
    own: set[tuple[str, str]] = set()
    _find_unmatched_names(self.args, models, own)
    if self.args.pipeline_model_parallel_size > 1:
        own = own.intersection(*gathered(own, mpu.get_pipeline_model_parallel_group()))
    for flag, name in sorted(own) if is_rank_zero() else ():
        logger.warning(
            f"--{flag} {name} matches nothing. Megatron's names are not transformers': it has "
            'decoder.layers.0.self_attention.linear_qkv, mlp.linear_fc1, embedding.word_embeddings and output_layer.'
        )
    return original(self, models)
