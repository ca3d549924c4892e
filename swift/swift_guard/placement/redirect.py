"""Requests for "the GPU": recognising them, and answering them with this rank's own device."""

from collections.abc import Callable

from swift_guard.device import device_module, get_device
from swift_guard.patching import Overlay
from swift_guard.upstream import Original, T

FACTORIES = (
    'arange', 'as_tensor', 'empty', 'empty_like', 'eye', 'full', 'full_like', 'linspace', 'ones', 'ones_like', 'rand',
    'rand_like', 'randint', 'randn', 'randn_like', 'randperm', 'tensor', 'zeros', 'zeros_like',
)  # fmt: skip


def names_default_accelerator(device: object) -> bool:
    """True for `'cuda'`, `torch.device('cuda')` and a bare index."""
    if isinstance(device, int):
        return not isinstance(device, bool)
    return (isinstance(device, str) or type(device).__name__ == 'device') and str(device) == 'cuda'


def _own(device: object) -> object:
    return get_device() if names_default_accelerator(device) else device


def on_own_device(function: Original[T], position: int | None = None, own: Original[object] = _own) -> Original[T]:
    """`function`, with a request for the GPU, as `device=` or at `position`, replaced by this rank's device."""

    def call(*args: object, **kwargs: object) -> T:
        if 'device' in kwargs:
            kwargs['device'] = own(kwargs['device'])
        elif position is not None and len(args) > position:
            args = (*args[:position], own(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return call


class TorchOnOwnDevice:
    """Takes the place of `torch` within one module, so that what it asks of CUDA goes to this rank's device."""

    def __init__(self, torch: object, enabled: Callable[[], bool]) -> None:
        self._torch, self._enabled = torch, enabled

    def __getattr__(self, name: str) -> object:
        value = getattr(self._torch, name)
        if (name == 'cuda' or name in FACTORIES) and self._enabled():
            return Overlay(device_module(), current_device=get_device) if name == 'cuda' else on_own_device(value)
        return value
