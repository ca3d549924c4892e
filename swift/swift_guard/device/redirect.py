"""What counts as a request for "the GPU", and where torch takes such requests."""

from typing import Any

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
