"""What the portable backend cannot do, and how it says so."""

from collections.abc import Callable
from typing import NoReturn

from swift_guard import SwiftGuardError, settings
from swift_guard.upstream import Arguments

REFUSAL = 'is not supported by the portable backend'
_NEEDS_NATIVE_KERNELS: dict[str, Callable[[object], bool]] = {
    **dict.fromkeys(('fp8_format', 'fp8_param_gather', 'fp4_format', 'fp4_param_gather', 'tp_comm_overlap'), bool),
    **dict.fromkeys(('te_rng_tracker', 'apply_rope_fusion', 'apply_dsa_kernel_fusion', 'use_fused_mhc'), bool),
    **dict.fromkeys(('moe_enable_deepep', 'optimizer_cuda_graph', 'use_megatron_fsdp'), bool),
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
        f'{feature} {REFUSAL} ({setting}). '
        'Leave it out, or unset that variable on a machine with an accelerator and Transformer Engine.'
    )


def unsupported(feature: str) -> type:
    """A name that upstream can import and subclass, but not call."""

    class Unsupported:
        def __init__(self, *args: object, **kwargs: object) -> None:
            refuse(feature)

    return Unsupported


def unsupported_flags(flags: dict[str, object]) -> dict[str, object]:
    return {name: flags[name] for name, needs in _NEEDS_NATIVE_KERNELS.items() if name in flags and needs(flags[name])}


def refuse_unsupported_flags(args: Arguments) -> None:
    if flags := unsupported_flags(vars(args)):
        refuse(', '.join(f'--{name} {str(value).lower()}' for name, value in flags.items()))
