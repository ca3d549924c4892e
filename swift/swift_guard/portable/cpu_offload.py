"""Let Megatron's offloading optimizer, which tells originals from host copies by `is_cuda`, split CPU tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def posing_as_cuda(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within the block these tensors, and any made from them except by `.cpu()`, claim to be on CUDA."""
    real_classes: list[tuple[torch.Tensor, type]] = []

    def pose(tensor: torch.Tensor) -> None:
        if type(tensor) is not Posing:
            real_classes.append((tensor, type(tensor)))
            tensor.__class__ = Posing

    class Posing(torch.Tensor):
        is_cuda = True

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                if function is torch.Tensor.cpu:
                    return args[0].clone()
                result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                pose(result)
            return result

    try:
        for tensor in tensors:
            pose(tensor)
        yield
    finally:
        for tensor, real_class in real_classes:
            tensor.__class__ = real_class
