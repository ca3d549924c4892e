"""Refuse the flags and features that need native kernels, when the portable (plain-PyTorch) backend is in use."""

from collections.abc import Callable
from typing import NoReturn

from swift_guard import SwiftGuardError, settings
from swift_guard.upstream import Arguments

# `swift-guard rehearse` recognises a refusal by these words, and cuts the message at the setting that follows them.
REFUSAL = 'is not supported by the portable backend'

# For each flag, a function that says whether the flag's value needs native kernels. `bool` refuses any value but off.
_NEEDS_NATIVE_KERNELS: dict[str, Callable[[object], bool]] = {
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
    """Raise an error that says that the feature is not supported, and names the setting that chose this backend."""
    setting = 'SWIFT_GUARD_DEVICE=cpu' if settings.on_cpu() else 'SWIFT_GUARD_KERNELS=torch'
    raise SwiftGuardError(
        f'{feature} {REFUSAL} ({setting}). Train without this feature, '
        'or unset that variable and use a machine that has an accelerator and Transformer Engine.'
    )


def unsupported_class(feature: str) -> type:
    """Return a class that upstream can import and subclass, but that refuses the feature when it is called."""

    class Unsupported:
        def __init__(self, *args: object, **kwargs: object) -> None:
            refuse(feature)

    return Unsupported


def unsupported_flags(flags: dict[str, object]) -> dict[str, object]:
    """Return those of the flags whose values need native kernels."""
    unsupported = {}
    for name, needs_native_kernels in _NEEDS_NATIVE_KERNELS.items():
        if name in flags and needs_native_kernels(flags[name]):
            unsupported[name] = flags[name]
    return unsupported


def refuse_unsupported_flags(args: Arguments) -> None:
    """Raise if any flag needs native kernels, and name all such flags."""
    unsupported = unsupported_flags(vars(args))
    if unsupported:
        refuse(', '.join(f'--{name} {str(value).lower()}' for name, value in unsupported.items()))
