"""What the portable backend cannot do, and how it says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from swift_guard import settings
from swift_guard.errors import SwiftGuardError

_NEEDS_NATIVE_KERNELS: dict[str, Callable[[Any], bool]] = {
    'fp8_format': bool,
    'fp8_param_gather': bool,
    'fp4_format': bool,
    'fp4_param_gather': bool,
    'tp_comm_overlap': bool,
    'te_rng_tracker': bool,
    'apply_rope_fusion': bool,
    'apply_dsa_kernel_fusion': bool,
    'use_fused_mhc': bool,
    'moe_enable_deepep': bool,
    'optimizer_cuda_graph': bool,
    'use_megatron_fsdp': bool,
    'cp_partition_mode': lambda mode: mode == 'contiguous',
    'moe_token_dispatcher_type': lambda kind: kind == 'flex',
    'cross_entropy_fusion_impl': lambda kind: kind == 'te',
    'attention_backend': lambda backend: str(backend).startswith('flash_'),
    'main_params_dtype': lambda dtype: dtype == 'fp16',
    'exp_avg_dtype': lambda dtype: dtype in ('fp16', 'fp8'),
    'exp_avg_sq_dtype': lambda dtype: dtype in ('fp16', 'fp8'),
    'bridge_backend': lambda backend: backend == 'megatron-bridge',
}


def refuse(feature: str) -> NoReturn:
    setting = 'SWIFT_GUARD_DEVICE=cpu' if settings.on_cpu() else 'SWIFT_GUARD_KERNELS=torch'
    raise SwiftGuardError(
        f'{feature} is not supported by the portable backend ({setting}). '
        'Leave it out, or unset that variable on a machine with an accelerator and Transformer Engine.'
    )


def unsupported(feature: str) -> type:
    """A name that upstream can import and subclass, but not call."""

    class Unsupported:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            refuse(feature)

    return Unsupported


def unsupported_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name, needs in _NEEDS_NATIVE_KERNELS.items() if name in flags and needs(flags[name])}


def refuse_unsupported_flags(args: Any) -> None:
    if flags := unsupported_flags(vars(args)):
        refuse(', '.join(f'--{name} {str(value).lower()}' for name, value in flags.items()))
