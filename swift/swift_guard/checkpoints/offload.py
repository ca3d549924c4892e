"""Megatron's offloading optimizer, which trains its own copies of the weights and writes them back after each step."""

from swift_guard.upstream import Optimizer, mcore


def is_offloading(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, mcore.optimizer.cpu_offloading.HybridDeviceOptimizer)


def offloading_parts(megatron_optimizer: Optimizer) -> list[Optimizer]:
    parts = getattr(megatron_optimizer, 'chained_optimizers', [megatron_optimizer])
    return [inner for part in parts if is_offloading(inner := getattr(part, 'optimizer', None))]


def refresh_copies(optimizer: Optimizer) -> None:
    """From the restored fp32 master where the weight itself is rounded, and otherwise from the weight."""
    optimizer._move_new_state_to_right_device()
    for weight, own_copy in optimizer.param_to_inner_param.items():
        state = optimizer.state.get(weight, {}) if weight in optimizer.param_to_fp32_param else {}
        own_copy.data.copy_(state.get('master_param', weight))
