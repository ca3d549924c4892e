"""resume-remainders: resume the precision-aware optimizer from a fully reshardable checkpoint.

Upstream: for a bf16 weight, the precision-aware optimizer does not keep an fp32 master weight. It keeps only the 16
bits that bf16 lacks, the "remainder", as an int16. With `--dist_ckpt_optim_fully_reshardable true`, Megatron saves all
state as fp32, and `_set_main_param_and_optimizer_states` passes it back to Adam in that dtype.

Problem: Adam accepts remainders only as int16, so the resume crashes in `set_scaled_state`.

Fix: convert the remainders back to int16. fp32 represents every int16 exactly, so nothing is lost.
"""

from swift_guard.patching import MEGATRON_CORE, Patch
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors, torch

PATCH = Patch(
    group='crashes',
    fault='A checkpoint of the precision-aware optimizer that was saved with `--dist_ckpt_optim_fully_reshardable` '
    "cannot be resumed. Megatron stores the master weights' 16-bit remainders as floats, and Adam refuses them.",
    retire_when='megatron-core restores the remainders as integers.',
    versions=MEGATRON_CORE,
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def convert_remainders_to_int16(
    original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors
) -> None:
    if getattr(self.optimizer, 'store_param_remainders', False) and model_param.dtype == torch.bfloat16:
        tensors = {**tensors, 'param': tensors['param'].short()}
    original(self, model_param, tensors)
