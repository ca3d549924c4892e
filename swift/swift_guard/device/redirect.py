"""Requests for "the GPU": recognising them, and answering them with this rank's own device."""

from collections.abc import Callable
from typing import Any

from swift_guard.device.accelerator import device_module, get_device

FACTORIES = (
    'arange',
    'as_tensor',
    'empty',
    'empty_like',
    'eye',
    'full',
    'full_like',
    'linspace',
    'ones',
    'ones_like',
    'rand',
    'rand_like',
    'randint',
    'randn',
    'randn_like',
    'randperm',
    'tensor',
    'zeros',
    'zeros_like',
)


def names_default_accelerator(device: Any) -> bool:
    """True for `'cuda'`, `torch.device('cuda')` and a bare index."""
    if isinstance(device, int):
        return not isinstance(device, bool)
    return (isinstance(device, str) or type(device).__name__ == 'device') and str(device) == 'cuda'


def _own(device: Any) -> Any:
    return get_device() if names_default_accelerator(device) else device


def on_own_device(function: Callable[..., Any], position: int | None = None) -> Callable[..., Any]:
    """`function`, with a request for the GPU, as `device=` or at `position`, replaced by this rank's device."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if 'device' in kwargs:
            kwargs['device'] = _own(kwargs['device'])
        elif position is not None and len(args) > position:
            args = (*args[:position], _own(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return call


class _Runtime:
    """`torch.cuda`, answered by this rank's accelerator."""

    current_device = staticmethod(get_device)

    def __getattr__(self, name: str) -> Any:
        return getattr(device_module(), name)


class TorchOnOwnDevice:
    """Takes the place of `torch` within one module, so that what it asks of CUDA goes to this rank's device."""

    def __init__(self, torch: Any, enabled: Callable[[], bool]) -> None:
        self._torch, self._enabled = torch, enabled

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._torch, name)
        if (name == 'cuda' or name in FACTORIES) and self._enabled():
            return _Runtime() if name == 'cuda' else on_own_device(value)
        return value
