"""Find this rank's accelerator, and bind threads to it.

`get_device` is the one place that decides where a tensor goes. The patches in `placement/` make ms-swift use it.
"""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from swift_guard import SwiftGuardError, settings
from swift_guard.upstream import torch

# Device type -> the environment variable that chooses which of the node's devices a process sees.
_VISIBILITY_VARIABLES = {
    'cuda': 'CUDA_VISIBLE_DEVICES',
    'npu': 'ASCEND_RT_VISIBLE_DEVICES',
    'musa': 'MUSA_VISIBLE_DEVICES',
}


def get_device() -> str:
    """Return this rank's device with its type and index: `cuda:3`, `npu:3` or `cpu`.

    Use this in place of `'cuda'`, which is wrong on another accelerator, or a bare index, which names no type.
    """
    kind = device_type()
    if kind == 'cpu':
        return 'cpu'
    return f'{kind}:{local_rank()}'


def device_type() -> str:
    """Return `npu`, `musa`, `cuda` or `cpu`."""
    if settings.on_cpu():
        return 'cpu'
    return _detect()


@cache
def _detect() -> str:
    """Ask torch which kind of accelerator is available."""
    # CUDA comes last, because the NPU and MUSA adaptors make torch.cuda.is_available() return True.
    for kind in ('npu', 'musa'):
        vendor_package = f'torch_{kind}'
        if not hasattr(torch, kind) and find_spec(vendor_package):
            import_module(vendor_package)  # the import adds `torch.npu` or `torch.musa`
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return kind
    if torch.cuda.is_available():
        return 'cuda'
    return 'cpu'


def device_module() -> ModuleType:
    """Return torch's module for this kind of device, such as `torch.npu`."""
    kind = device_type()
    if kind == 'cpu':
        return torch.cuda  # on a CPU, the portable backend answers the calls of torch.cuda
    return getattr(torch, kind)


def local_rank() -> int:
    """Return this rank's index on its node. An unset or negative LOCAL_RANK counts as 0."""
    return max(0, int(os.environ.get('LOCAL_RANK', 0)))


def bind_thread() -> None:
    """Make this rank's device the calling thread's current device.

    Each thread has its own current device. A new thread starts with device 0 on CUDA, and with none on an NPU.
    """
    kind = device_type()
    if kind == 'cpu':
        return
    count = device_module().device_count()
    if local_rank() >= count:
        raise SwiftGuardError(
            f'Local rank {local_rank()} has no device: this node shows {count} {kind} devices. '
            f'Lower NPROC_PER_NODE to {count}, or make more devices visible with {_VISIBILITY_VARIABLES[kind]}.'
        )
    device_module().set_device(local_rank())
