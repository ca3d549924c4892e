"""What torch's C++ side does for a real device, and cannot do for one that Python defines."""

import functools

import torch
import torch.utils._device

from swift_guard.placement.redirect import FACTORIES
from swift_guard.portable.cpu_torch import register_with_torchscript


def _with_index(value):
    bare = isinstance(value, (str, torch.device)) and str(value) == 'npu'
    return f'npu:{torch.npu.current_device()}' if bare else value


def _on_the_bound_device(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        for needs_pinned_memory in ('pin_memory', 'non_blocking'):
            kwargs.pop(needs_pinned_memory, None)
        return function(*map(_with_index, args), **{name: _with_index(value) for name, value in kwargs.items()})

    return register_with_torchscript(function, call)


def install():
    """Make `npu` without an index mean the bound device, and make pinning memory do nothing."""
    torch.utils._device._device_constructors()
    for name in FACTORIES:
        setattr(torch, name, _on_the_bound_device(getattr(torch, name)))
    torch.Tensor.to = _on_the_bound_device(torch.Tensor.to)
    torch.Tensor.npu = lambda self, device=None, non_blocking=False: self.to('npu')
    torch.Tensor.pin_memory = lambda self, device=None: self
    torch.Tensor.is_pinned = lambda self: False
    torch.Tensor.record_stream = lambda self, stream: None
