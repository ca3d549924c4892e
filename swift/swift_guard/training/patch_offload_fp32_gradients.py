"""offload-fp32-gradients: update the fp32 weights that stay on the device when the optimizer is partly offloaded.

Upstream: with the precision-aware optimizer, Megatron stores a weight's gradient in `decoupled_grad`, and not in
`grad`. `HybridDeviceOptimizer._set_sub_optimizer_grads` passes it on to each copy that the optimizer has made of a
weight: a copy on the host, or an fp32 copy on the device.

Problem: an fp32 weight that stays on the device needs no copy, so nothing sets its `grad`. The device's optimizer skips
the weight, which keeps its initial value for the entire run. There is no warning.

Fix: set `grad` from `decoupled_grad` on those weights too.
"""

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Optimizer, Original

_OPTIMIZER = 'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer'

PATCH = Patch(
    group='results',
    fault='With `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1, fp32 weights that '
    'stay on the device are never updated.',
    retire_when="Megatron's offloading optimizer passes on the gradients of these weights.",
    changes_numbers='With partial offload, fp32 weights on the device are updated.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_OPTIMIZER: '_set_sub_optimizer_grads'},
)


@PATCH.wraps(f'{_OPTIMIZER}._set_sub_optimizer_grads')
def set_gradients_on_device(original: Original[None], self: Optimizer) -> None:
    """Give a gradient to each weight that the device's optimizer updates directly."""
    original(self)
    if not self.gpu_optimizer:  # Everything is offloaded.
        return
    for group in self.gpu_optimizer.param_groups:
        for weight in group['params']:
            if not hasattr(weight, 'decoupled_grad'):
                continue
            if weight.decoupled_grad is None:
                weight.grad = None
            else:
                weight.grad = weight.decoupled_grad.to(weight.dtype)
