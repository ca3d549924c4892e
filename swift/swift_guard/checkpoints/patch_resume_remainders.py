from swift_guard.patching import MEGATRON_CORE, Patch
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors, torch

PATCH = Patch(
    group='crashes',
    fault='A checkpoint of the precision-aware optimizer that was saved with `--dist_ckpt_optim_fully_reshardable` '
    "cannot be resumed: Megatron stores the master weights' 16-bit remainders as floats, and Adam refuses them.",
    retire_when='megatron-core restores them as integers.',
    versions=MEGATRON_CORE,
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def restore_as_integers(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    """fp32 holds every int16 exactly, so nothing was lost."""
    if getattr(self.optimizer, 'store_param_remainders', False) and model_param.dtype == torch.bfloat16:
        tensors = {**tensors, 'param': tensors['param'].short()}
    original(self, model_param, tensors)
