"""Skip the copies from the device to the host that mcore-bridge asks for while it gathers a weight.

The bridge asks in two ways. It ends with `weight.to(device='cpu')`. Before that, it gathers a weight of more than
256 MiB in chunks, and stores each one with `on_host[rows] = chunk.cpu()`.

These are torch function modes, so they affect only the thread that enters them. They leave every collective as it is.
This module imports torch, so import it inside a function.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from swift_guard.speed import host_buffers


class KeepOnDevice(TorchFunctionMode):
    """Within this mode, `tensor.to(device='cpu')` returns the tensor where it is."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        # Compare the name, because torch_npu and the portable backend replace `Tensor.to` with wrappers.
        if _name_of(func) == 'to' and [*args[1:], *kwargs.values()] == ['cpu']:
            return args[0]
        return func(*args, **kwargs)


class DirectChunks(TorchFunctionMode):
    """Within this mode, `on_host[rows] = chunk.cpu()` copies the chunk once and not twice.

    `on_host` comes from `torch.empty`, which gets it from `host_buffers` here. With `discard`, the statement copies
    nothing. `on_host` is then never written, and so takes no memory.
    """

    def __init__(self, discard: bool) -> None:
        super().__init__()
        self._discard = discard
        self._chunk: object = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        name = _name_of(func)
        if name == 'cpu':
            self._chunk = args[0]
            return args[0]
        if name == '__setitem__' and args[2] is self._chunk:
            self._chunk = None  # lets the bridge free the chunk's device memory
            if self._discard:
                return None
        result: Any = func(*args, **(kwargs or {}))
        return host_buffers.in_place_of(result) if name == 'empty' else result


def _name_of(function: object) -> str:
    return getattr(function, '__name__', '')
