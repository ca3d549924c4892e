"""Sequence boundaries that stay on the device, but whose values can be read without waiting for it.

Upstream uses one tensor of boundaries (`cu_seqlens`) in two ways. It passes the tensor to kernels, which need it on the
device, and it reads single values in Python, which waits for the device. `HostBackedBoundaries` serves both uses, so a
wrapper need not know which of them the installed release makes.

This module imports torch, so patch files import it inside their functions.
"""

import copy
import dataclasses
from typing import Any

import torch

from swift_guard.common import run_state
from swift_guard.upstream import PackedSeqParams

_BOUNDARY_FIELDS = ('cu_seqlens_q', 'cu_seqlens_kv', 'cu_seqlens_q_padded', 'cu_seqlens_kv_padded')


class HostBackedBoundaries(torch.Tensor):
    """A one-dimensional tensor on the device that answers reads from its copy on the host.

    Only the methods below differ from a plain tensor's. Every other operation runs on the device.
    """

    # As for `torch.nn.Parameter`, operations return plain tensors and do not pass through Python.
    __torch_function__ = torch.nn.Parameter.__torch_function__

    host_copy: torch.Tensor

    def tolist(self) -> list[int]:
        return self.host_copy.tolist()

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.host_copy.clone()

    def __getitem__(self, index: Any) -> torch.Tensor:
        """Return a single boundary as a scalar on the host, which torch also accepts in operations on the device."""
        if isinstance(index, int):
            return self.host_copy[index].clone()
        return super().__getitem__(index)

    def __floordiv__(self, divisor: Any) -> torch.Tensor:
        """Divide both copies. Context parallelism divides the boundaries by its number of ranks."""
        quotient = super().__floordiv__(divisor)
        if isinstance(divisor, int):
            return _pair(quotient, self.host_copy // divisor)
        return quotient

    # Upstream calls the next two before a read. They change nothing in such a tensor, and must not lose the host copy.

    def detach(self) -> torch.Tensor:
        return self

    def reshape(self, *shape: Any, **named: Any) -> torch.Tensor:
        if shape == (-1,):
            return self
        return super().reshape(*shape, **named)


def _pair(on_device: torch.Tensor, host_copy: torch.Tensor) -> HostBackedBoundaries:
    """Return a tensor that shares the memory of `on_device`, and reads from `host_copy`."""
    # Without `detach`, the result would keep `on_device` alive, and with it the notes that hold the result.
    paired = on_device.detach().as_subclass(HostBackedBoundaries)
    paired.host_copy = host_copy
    return paired


def backed_by_host(boundaries: Any) -> Any:
    """Return the boundaries as `HostBackedBoundaries`. Return a value that has no copy on the host as it is.

    The result is the same object at each call, because fla caches its chunk indices by the identity of the boundaries.
    """
    notes = run_state.notes_of(boundaries)
    if notes.host_copy is None or isinstance(boundaries, HostBackedBoundaries):
        return boundaries
    if notes.host_backed is None:
        paired = _pair(boundaries, notes.host_copy)
        # Other patches find the same notes on the new tensor.
        for field in dataclasses.fields(notes):
            setattr(run_state.note_on(paired), field.name, getattr(notes, field.name))
        notes.host_backed = paired
    return notes.host_backed


def argument_backed_by_host(argument: Any) -> Any:
    """Return a function's argument with host-backed boundaries, if it is such a tensor or a `PackedSeqParams`."""
    if isinstance(argument, torch.Tensor):
        return backed_by_host(argument)
    if hasattr(argument, 'cu_seqlens_q'):
        return _params_backed_by_host(argument)
    return argument


def _params_backed_by_host(packed: PackedSeqParams) -> PackedSeqParams:
    """Return a copy of `packed` with host-backed boundaries. The other layers keep the original."""
    backed = copy.copy(packed)
    for field in _BOUNDARY_FIELDS:
        if hasattr(packed, field):
            setattr(backed, field, backed_by_host(getattr(packed, field)))
    return backed
