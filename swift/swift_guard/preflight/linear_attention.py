"""Check that fla (flash-linear-attention) works on this machine. Qwen3.5's linear attention needs it."""

from importlib import import_module

from swift_guard.patching.versions import Versions, installed_version
from swift_guard.preflight.checks import Check
from swift_guard.upstream import torch

_IMPORTED_BY_MEGATRON = ('fla.modules.l2norm', 'fla.modules.convolution', 'fla.ops.gated_delta_rule')
# With these releases of Triton, fla computes wrong gradients on Hopper GPUs unless tilelang is installed.
_TRITON_WRONG_ON_HOPPER = Versions('triton', '3.4', '3.7.1')
_HOPPER = 9  # the major number of its CUDA compute capability
_AFFECTED_MODELS = 'Qwen3.5 and other models with linear attention'


def check() -> Check:
    """Import fla, and report whether it works. A problem is only a warning, because other models do not need fla."""
    fla_version = installed_version('fla-core')
    if not fla_version:
        return Check(
            'fla', 'warning', f'fla-core is not installed. {_AFFECTED_MODELS} need it. Run `pip install fla-core`.'
        )

    try:
        for module in _IMPORTED_BY_MEGATRON:
            import_module(module)
    except Exception as error:
        return Check(
            'fla',
            'warning',
            f'Importing fla failed ({type(error).__name__}: {error}), so {_AFFECTED_MODELS} cannot start. '
            'Install the release of Triton that this torch requires, and then reinstall fla-core.',
        )

    triton_version = installed_version('triton')
    uses_faulty_triton = _TRITON_WRONG_ON_HOPPER.match() and not installed_version('tilelang')
    if uses_faulty_triton and torch.cuda.get_device_properties(0).major == _HOPPER:
        return Check(
            'fla',
            'warning',
            f'On Hopper GPUs, Triton {triton_version} computes wrong gradients for {_AFFECTED_MODELS}. '
            'Run `pip install tilelang`, or use a torch that comes with Triton 3.7.1 or newer.',
        )
    return Check('fla', 'ok', f'fla-core {fla_version} can be imported with Triton {triton_version}.')
