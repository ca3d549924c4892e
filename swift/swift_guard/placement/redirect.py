"""Recognise a request for "the current GPU", and answer it with this rank's own device."""

from collections.abc import Callable

from swift_guard.device import device_module, get_device
from swift_guard.patching import Overlay
from swift_guard.upstream import Original, T

# torch's functions that create a tensor, and that take `device=`.
FACTORIES = (
    'arange', 'as_tensor', 'empty', 'empty_like', 'eye', 'full', 'full_like', 'linspace', 'ones', 'ones_like', 'rand',
    'rand_like', 'randint', 'randn', 'randn_like', 'randperm', 'tensor', 'zeros', 'zeros_like',
)  # fmt: skip


def names_default_accelerator(device: object) -> bool:
    """Return True for `'cuda'`, `torch.device('cuda')` and a bare index. A full name such as `cuda:1` gives False."""
    if isinstance(device, int):
        return not isinstance(device, bool)
    # The class is recognised by its name, so that this function needs no import of torch.
    is_device = isinstance(device, str) or type(device).__name__ == 'device'
    return is_device and str(device) == 'cuda'


def _redirected(device: object) -> object:
    if names_default_accelerator(device):
        return get_device()
    return device


def on_own_device(
    function: Original[T], position: int | None = None, own: Original[object] = _redirected
) -> Original[T]:
    """Wrap a function so that a request for the current GPU becomes a request for this rank's device.

    The device is the argument `device=`, or else the positional argument at `position`. `own` maps the requested device
    to the one that is used.
    """

    def call(*args: object, **kwargs: object) -> T:
        if 'device' in kwargs:
            kwargs['device'] = own(kwargs['device'])
        elif position is not None and len(args) > position:
            args = (*args[:position], own(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return call


class TorchOnOwnDevice:
    """A stand-in for `torch` within one upstream module. What that module asks of CUDA goes to this rank's device."""

    def __init__(self, torch: object, enabled: Callable[[], bool]) -> None:
        self._torch = torch
        self._enabled = enabled

    def __getattr__(self, name: str) -> object:
        value = getattr(self._torch, name)
        if name == 'cuda' and self._enabled():
            # On an NPU, `torch.cuda.synchronize()` becomes `torch.npu.synchronize()`, and so on.
            return Overlay(device_module(), current_device=get_device)
        if name in FACTORIES and self._enabled():
            return on_own_device(value)
        return value
