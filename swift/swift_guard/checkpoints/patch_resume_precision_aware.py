"""resume-precision-aware: let a job with `--use_precision_aware_optimizer` resume on megatron-core before 0.17.

Upstream: the distributed optimizer saves a flag named `padding` beside each parameter's state. For the precision-aware
optimizer, `_set_main_param_and_optimizer_states` passes every saved entry to Adam as optimizer state.

Problem: Adam has no state of that name, so the resume crashes with "KeyError: 'padding'".

Fix: remove that entry first.
"""

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Optimizer, Original, Tensor, Tensors

PATCH = Patch(
    group='crashes',
    fault='A resume with `--use_precision_aware_optimizer` crashes, because a padding flag is treated as optimizer '
    'state.',
    retire_when='megatron-core 0.17 is the oldest supported release.',
    versions=Versions('megatron-core', '0.15', '0.17'),
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._set_main_param_and_optimizer_states')
def drop_padding_flag(original: Original[None], self: Optimizer, model_param: Tensor, tensors: Tensors) -> None:
    without_padding = {name: value for name, value in tensors.items() if name != 'padding'}
    original(self, model_param, without_padding)
