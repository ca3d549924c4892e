"""Context parallelism by gathering keys and values. Each rank keeps its own queries.

Megatron cuts a sequence into two chunks a rank, and gives rank r the r-th from the front and the r-th from the back.
"""

import itertools

import torch
from torch import Tensor

from swift_guard.upstream import ProcessGroup


def positions(local_length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    """Where this rank's tokens lie in the whole sequence."""
    chunks = torch.arange(local_length * ranks, device=device).view(2 * ranks, -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def packed_positions(boundaries: Tensor, total: int, ranks: int, rank: int) -> Tensor:
    """`positions` for several sequences in one row. The arguments are those of Transformer Engine's function."""
    spans = itertools.pairwise(boundaries.tolist())
    return torch.cat(
        [start + positions((end - start) // ranks, rank, ranks, boundaries.device) for start, end in spans]
    )


def gather(tokens: Tensor, group: ProcessGroup) -> Tensor:
    """[tokens, ...] in, [tokens, ranks, ...] out. Each rank gets the summed gradient of its own part."""
    # Not at the top: Megatron imports this package while it is itself being imported.
    from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region

    everyone = gather_from_sequence_parallel_region(tokens.contiguous(), tensor_parallel_output_grad=True, group=group)
    return everyone.unflatten(0, (group.size(), -1)).transpose(0, 1)


def in_order(gathered: Tensor) -> Tensor:
    """One sequence from `gather`, as [tokens of all ranks, ...]."""
    fronts, backs = gathered.transpose(0, 1).chunk(2, dim=1)
    return torch.cat([fronts, backs.flip(0)]).flatten(0, 1)
