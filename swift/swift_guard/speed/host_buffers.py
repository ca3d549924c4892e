"""Host memory for the large tensors of a save, which later tensors of the same size use again.

Memory that a process has never written is slow: the kernel finds and clears each page at the first write, and that
takes longer than the copy itself. So a buffer is kept when its tensor is freed. It is marked with MADV_FREE, which lets
the kernel take the pages back whenever it needs memory. A kept buffer therefore never makes a node run out.
"""

import contextlib
import mmap
import weakref
from collections import defaultdict

from swift_guard.upstream import Tensor, torch

_SMALLEST_BYTES = 2**17  # malloc itself reuses the memory of smaller tensors
# A size in bytes -> the buffers that no tensor uses. Any thread may append, but only the exporting thread removes.
_unused: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
_leases_by_address: weakref.WeakValueDictionary[int, memoryview] = weakref.WeakValueDictionary()


def in_place_of(empty: Tensor) -> Tensor:
    """Return a tensor to use instead of a new one from `torch.empty`. Its values are undefined too.

    A large host tensor gets a buffer, which is used again once the tensor and all of its views are freed.
    """
    if not empty.is_cpu or empty.nbytes < _SMALLEST_BYTES:
        return empty
    unused = _unused[empty.nbytes]
    buffer = unused.pop() if unused else _allocate(empty.nbytes)
    lease = memoryview(buffer)  # The tensor's storage holds the only reference to this object.
    weakref.finalize(lease, _keep, buffer).atexit = False  # At exit, a thread may still be writing the tensor.
    tensor: Tensor = torch.frombuffer(lease, dtype=torch.uint8).view(empty.dtype).view(empty.shape)
    _leases_by_address[tensor.data_ptr()] = lease
    return tensor


def is_in_a_buffer(tensor: Tensor) -> bool:
    """Return whether the tensor's memory comes from `in_place_of`, and so belongs to no model."""
    return tensor.untyped_storage().data_ptr() in _leases_by_address


def _allocate(size: int) -> mmap.mmap:
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def _keep(buffer: mmap.mmap) -> None:
    """Keep a buffer for the next tensor, but only if the kernel agrees to take its pages back when it needs them."""
    with contextlib.suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_FREE)
        _unused[len(buffer)].append(buffer)
