"""Which accelerator this process has, and binding threads to it."""

import os
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from swift_guard import SwiftGuardError, settings
from swift_guard.upstream import torch

_VISIBILITY = {'cuda': 'CUDA_VISIBLE_DEVICES', 'npu': 'ASCEND_RT_VISIBLE_DEVICES', 'musa': 'MUSA_VISIBLE_DEVICES'}


@cache
def _detect() -> str:
    # CUDA comes last: the NPU and MUSA adaptors make torch.cuda.is_available() true.
    for name in ('npu', 'musa'):
        if not hasattr(torch, name) and find_spec(f'torch_{name}'):
            __import__(f'torch_{name}')
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return 'cuda' if torch.cuda.is_available() else 'cpu'


def device_type() -> str:
    """`npu`, `musa`, `cuda` or `cpu`."""
    return 'cpu' if settings.on_cpu() else _detect()


def device_module() -> ModuleType:
    """`torch.npu`, say. On a CPU it is `torch.cuda`, which the CPU adaptor answers."""
    return getattr(torch, device_type().replace('cpu', 'cuda'))


def local_rank() -> int:
    return max(0, int(os.environ.get('LOCAL_RANK', 0)))


def get_device() -> str:
    kind = device_type()
    return kind if kind == 'cpu' else f'{kind}:{local_rank()}'


def bind_thread() -> None:
    """The current device belongs to a thread, and a new thread has device 0 or none."""
    kind = device_type()
    if kind == 'cpu':
        return
    count = device_module().device_count()
    if local_rank() >= count:
        raise SwiftGuardError(
            f'Local rank {local_rank()} has no device: this node shows {count} {kind} devices. '
            f'Lower NPROC_PER_NODE to {count}, or make more visible with {_VISIBILITY[kind]}.'
        )
    device_module().set_device(local_rank())
