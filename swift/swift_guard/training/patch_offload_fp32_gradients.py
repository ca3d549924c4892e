from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Optimizer, Original

_OPTIMIZER = 'megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer'
PATCH = Patch(
    group='results',
    fault='With `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1, fp32 weights that '
    'stay on the device are never updated.',
    retire_when="Megatron's offloading optimizer passes their gradients on.",
    changes_numbers='With partial offload, fp32 weights on the device are updated.',
    versions=Versions('megatron-core', '0.15', '0.21'),
    fault_in={_OPTIMIZER: '_set_sub_optimizer_grads'},
)


@PATCH.wraps(f'{_OPTIMIZER}._set_sub_optimizer_grads')
def pass_them_on(original: Original[None], self: Optimizer) -> None:
    """Upstream hands a gradient to each copy that it has made, and these weights need no copy."""
    original(self)
    for group in self.gpu_optimizer.param_groups if self.gpu_optimizer else ():
        for weight in group['params']:
            if hasattr(weight, 'decoupled_grad'):
                weight.grad = None if weight.decoupled_grad is None else weight.decoupled_grad.to(weight.dtype)
