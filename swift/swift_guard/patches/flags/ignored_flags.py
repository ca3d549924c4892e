import os

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch
from swift_guard.upstream import Arguments, Original

PATCH = Patch(
    fault='DPO accepts `--offload_model`, `--offload_optimizer` and, with LoRA, `--ref_model`, and ignores them.',
    retire_when='ms-swift honours or rejects them.',
)


@PATCH.wraps('swift.megatron.arguments.sft_args:MegatronSftArguments.__post_init__')
def warn(original: Original[None], self: Arguments) -> None:
    original(self)
    if not is_rank_zero() or self.rlhf_type in ('grpo', 'gkd'):
        return
    for flag in ('offload_model', 'offload_optimizer'):
        if getattr(self, flag):
            logger.warning(
                f'--{flag} has no effect here: it frees memory for the rollouts of GRPO and GKD. '
                'To save device memory, use --optimizer_cpu_offload true.'
            )
    another = self.ref_model and os.path.realpath(self.ref_model) != os.path.realpath(self.model)
    if another and self.tuner_type != 'full':
        logger.warning(
            f'--ref_model {self.ref_model} is not loaded: with LoRA the reference is the base model. '
            'Use --ref_adapters, or --tuner_type full.'
        )
