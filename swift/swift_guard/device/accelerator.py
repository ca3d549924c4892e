"""Which accelerator this process has."""

import os
from importlib.util import find_spec

from swift_guard import settings


def device_type() -> str:
    """`npu`, `musa`, `cuda` or `cpu`."""
    if settings.on_cpu():
        return 'cpu'
    import torch

    # CUDA comes last: the NPU and MUSA adaptors make torch.cuda.is_available() true.
    for name in ('npu', 'musa'):
        if not hasattr(torch, name) and find_spec(f'torch_{name}'):
            __import__(f'torch_{name}')
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return 'cuda' if torch.cuda.is_available() else 'cpu'


def local_rank() -> int:
    return max(0, int(os.environ.get('LOCAL_RANK', 0)))


def get_device() -> str:
    kind = device_type()
    return kind if kind == 'cpu' else f'{kind}:{local_rank()}'
