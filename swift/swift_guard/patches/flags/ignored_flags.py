from swift_guard.cluster.identity import is_rank_zero
from swift_guard.flags import effects, given
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    fault='Many flags are accepted and then ignored, always or in some jobs. This fix names each one that a command '
    'sets. [Flags](flags.md) lists them.',
    retire_when='ms-swift honours or rejects them.',
    needs={'mcore_bridge': 'ModelConfig', 'megatron.core.optimizer': 'OptimizerConfig'},
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def warn(original: Original[None], self: Arguments) -> None:
    original(self)
    if is_rank_zero() and not self.skip_megatron_init:
        for warning in effects.warnings(given.not_default, self):
            logger.warning(warning)
