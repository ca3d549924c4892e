"""Implement context parallelism by gathering all keys and values. Each rank keeps only its own queries.

Megatron cuts a sequence into two chunks per rank, in zigzag order: rank r gets the r-th chunk from the front and the
r-th chunk from the back. With two ranks and the chunks 0 1 2 3, rank 0 has the chunks 0 and 3, and rank 1 has 1 and 2.
"""

from itertools import pairwise

import torch
from torch import Tensor

from swift_guard.upstream import ProcessGroup


def positions(local_length: int, rank: int, cp_size: int, device: torch.device) -> Tensor:
    """Return the position of each of this rank's `local_length` tokens in the complete sequence."""
    chunks = torch.arange(local_length * cp_size, device=device).view(2 * cp_size, -1)  # [chunks, chunk_length]
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def packed_positions(cu_seqlens: Tensor, total_tokens: int, cp_size: int, rank: int) -> Tensor:
    """Return the position of each of this rank's tokens in a row of packed sequences.

    This replaces Transformer Engine's `thd_get_partitioned_indices`, and takes the same arguments.
    """
    per_sequence = []
    for start, end in pairwise(cu_seqlens.tolist()):
        local_length = (end - start) // cp_size
        per_sequence.append(start + positions(local_length, rank, cp_size, cu_seqlens.device))
    return torch.cat(per_sequence)


def gather(tokens: Tensor, group: ProcessGroup) -> Tensor:
    """Gather the tokens of all ranks: [tokens, ...] in, [tokens, ranks, ...] out.

    In the backward pass, each rank gets the gradient of its own tokens, summed over all ranks.
    """
    # This import cannot be at the top, because Megatron imports this package while Megatron itself is being imported.
    from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region

    gathered = gather_from_sequence_parallel_region(tokens.contiguous(), tensor_parallel_output_grad=True, group=group)
    by_rank = gathered.unflatten(0, (group.size(), -1))  # [ranks, tokens, ...]
    return by_rank.transpose(0, 1)


def restore_order(gathered: Tensor) -> Tensor:
    """Undo the zigzag order of one gathered sequence: [tokens, ranks, ...] in, [ranks * tokens, ...] out."""
    front_chunks, back_chunks = gathered.transpose(0, 1).chunk(2, dim=1)  # both [ranks, chunk_length, ...]
    return torch.cat([front_chunks, back_chunks.flip(0)]).flatten(0, 1)
