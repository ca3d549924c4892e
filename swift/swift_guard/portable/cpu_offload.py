"""Let Megatron's offloading optimizer work on CPU tensors.

That optimizer tells the original parameters from their host copies by `is_cuda`. On a CPU rank the attribute is false
for both, so the originals must pretend to be on CUDA while the optimizer divides them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def pretend_on_cuda(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block, make `is_cuda` true for these tensors and for any made from them, except by `.cpu()`."""
    real_classes: list[tuple[torch.Tensor, type]] = []

    def make_fake(tensor: torch.Tensor) -> None:
        # Changing the class in place keeps the tensor's identity, and the optimizer uses tensors as dictionary keys.
        if type(tensor) is not FakeCudaTensor:
            real_classes.append((tensor, type(tensor)))
            tensor.__class__ = FakeCudaTensor

    class FakeCudaTensor(torch.Tensor):
        """A CPU tensor that says that it is on CUDA."""

        is_cuda = True

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            """Run an operation on the real data, and make its result a fake CUDA tensor too."""
            with torch._C.DisableTorchFunctionSubclass():
                if function is torch.Tensor.cpu:
                    return args[0].clone()  # a plain copy, as from a real GPU
                result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                make_fake(result)
            return result

    try:
        for tensor in tensors:
            make_fake(tensor)
        yield
    finally:
        for tensor, real_class in real_classes:
            tensor.__class__ = real_class
