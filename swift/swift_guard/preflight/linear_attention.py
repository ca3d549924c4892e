"""Whether fla, which Qwen3.5's linear attention runs on, will work on this machine."""

from importlib import import_module

from swift_guard.patching.versions import Versions, installed_version
from swift_guard.preflight.checks import Check
from swift_guard.upstream import torch

_IMPORTED_BY_MEGATRON = ('fla.modules.l2norm', 'fla.modules.convolution', 'fla.ops.gated_delta_rule')
_WRONG_ON_HOPPER = Versions('triton', '3.4', '3.7.1')
_HOPPER = 9


def check() -> Check:
    """Imports fla. Nothing here is a fault, as other models do without it."""
    needed = 'Qwen3.5 and other models with linear attention'
    if not (version := installed_version('fla-core')):
        return Check('fla', 'warning', f'It is not installed, and {needed} need it. Run `pip install fla-core`.')
    try:
        for module in _IMPORTED_BY_MEGATRON:
            import_module(module)
    except Exception as error:
        remedy = 'Install the Triton that this torch names, then reinstall fla-core.'
        return Check('fla', 'warning', f'{needed} cannot start: {type(error).__name__}: {error}. {remedy}')
    triton = installed_version('triton')
    suspect = _WRONG_ON_HOPPER.match() and not installed_version('tilelang')
    if suspect and torch.cuda.get_device_properties(0).major == _HOPPER:
        remedy = 'Run `pip install tilelang`, or use a torch with Triton 3.7.1 or newer.'
        return Check('fla', 'warning', f'On Hopper, Triton {triton} gives {needed} wrong gradients. {remedy}')
    return Check('fla', 'ok', f'fla-core {version} imports, on Triton {triton}')
