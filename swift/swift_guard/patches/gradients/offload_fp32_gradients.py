from swift_guard.patching import MEGATRON_CORE, Patch
from swift_guard.upstream import Optimizer, Original

PATCH = Patch(
    fault='With `--use_precision_aware_optimizer` and an `--optimizer_offload_fraction` below 1, fp32 weights that '
    'stay on the device are never updated.',
    retire_when="Megatron's offloading optimizer passes their gradients on.",
    versions=MEGATRON_CORE,
)


@PATCH.wraps('megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer._set_sub_optimizer_grads')
def pass_them_on(original: Original[None], self: Optimizer) -> None:
    """Upstream hands a gradient to each copy that it has made, and these weights need no copy."""
    original(self)
    for group in self.gpu_optimizer.param_groups if self.gpu_optimizer else ():
        for weight in group['params']:
            if hasattr(weight, 'decoupled_grad'):
                weight.grad = None if weight.decoupled_grad is None else weight.decoupled_grad.to(weight.dtype)
