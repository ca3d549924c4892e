"""Weigh the MTP loss by the tokens of a whole micro-batch, where upstream counts one context-parallel shard's."""

from collections.abc import Callable
from typing import Any

_IGNORED = -100


def keeping(function: Callable[..., Any], results: list[Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[-1]

    return call


def counted(labels: Any, mask: Any) -> Any:
    return labels != _IGNORED if mask is None else (labels != _IGNORED) & mask.bool()


def token_weight(model: Any, supervised: Any, predicted: Any) -> Any:
    """Stays on the device. The masks say which tokens the main head and this MTP head train on."""
    import torch

    counts = torch.stack([supervised.sum(), predicted.sum()]).float()
    torch.distributed.all_reduce(counts, group=model.cp_group)
    config = model.config
    # Megatron divides the summed gradients by the main head's tokens, or else averages them over the shards.
    divisor = counts[0] if config.calculate_per_token_loss else config.context_parallel_size
    return divisor / counts[1].clamp(min=1) * config.mtp_loss_scaling_factor / config.mtp_unroll_steps
