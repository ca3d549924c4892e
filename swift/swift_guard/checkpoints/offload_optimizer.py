"""Helpers for Megatron's `HybridDeviceOptimizer`, which `--optimizer_cpu_offload` selects.

That optimizer makes its own copies of the weights when it is created. It updates those copies, and writes them back to
the model after each step.
"""

from swift_guard.upstream import Optimizer, mcore


def is_offloading(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, mcore.optimizer.cpu_offloading.HybridDeviceOptimizer)


def find_all(megatron_optimizer: Optimizer) -> list[Optimizer]:
    """Return the offloading optimizers inside the trainer's optimizer, which may be a chain of several."""
    offloading = []
    for wrapper in getattr(megatron_optimizer, 'chained_optimizers', [megatron_optimizer]):
        inner = getattr(wrapper, 'optimizer', None)
        if is_offloading(inner):
            offloading.append(inner)
    return offloading


def refresh_copies(optimizer: Optimizer) -> None:
    """Overwrite the optimizer's copies of the weights with the values that were just loaded."""
    optimizer._move_new_state_to_right_device()
    for weight, optimizer_copy in optimizer.param_to_inner_param.items():
        source = weight
        # A half-precision weight is rounded, so prefer its fp32 master weight if the checkpoint has restored one.
        if weight in optimizer.param_to_fp32_param:
            source = optimizer.state.get(weight, {}).get('master_param', weight)
        optimizer_copy.data.copy_(source)
