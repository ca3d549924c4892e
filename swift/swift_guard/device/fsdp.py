"""Megatron-FSDP puts fp32 master tensors, spread over all ranks, in the place of a model's parameters."""

from typing import Any


def as_built(parameter: Any) -> Any:
    """The tensor that the layer computes with: it has the true dtype, this rank's shape and all of Megatron's marks."""
    return getattr(parameter, 'orig_param', parameter)
