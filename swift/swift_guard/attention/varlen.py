"""Check the metadata of packed sequences against the rules that the kernels assume but do not check.

A packed batch is one row that holds several sequences. For two sequences of 3 and 2 tokens:

    position_ids = [[0, 1, 2, 0, 1]]    each 0 starts a sequence
    cu_seqlens   = [0, 3, 5]            the cumulative lengths, which are the boundaries of the sequences
    max_seqlen   = 3                    the length of the longest sequence

Each function returns a description of the first broken rule, or None if the metadata is valid.
"""

from itertools import pairwise

from swift_guard.upstream import Tensor


def find_position_error(position_ids: Tensor, tokens: int) -> str | None:
    """Check the position ids of a row of `tokens` tokens. Pass a host tensor, as reading a device's would sync."""
    shape = list(position_ids.shape)
    if shape != [1, tokens] or tokens == 0:
        return f'the position ids must be one row with an id for each of the {tokens} tokens, but have shape {shape}'

    first_id = int(position_ids[0, 0])
    if first_id != 0:
        return f'the first position id must be 0, but is {first_id}'
    return None


def find_boundary_error(
    cu_seqlens: list[int], max_seqlen: int, tokens: int, samples: int = 1, length_multiple: int = 1
) -> str | None:
    """Check the boundaries of a row of `tokens` tokens, into which `samples` samples were packed.

    Each sequence's length must be a multiple of `length_multiple`. Zigzag context parallelism needs that, because it
    cuts each sequence into two equal chunks per rank.
    """
    lengths = [end - start for start, end in pairwise(cu_seqlens)]

    # More sequences than samples are valid, because padding can form a sequence of its own.
    if len(lengths) < max(1, samples):
        return f'each of its {samples} samples must start a sequence, but cu_seqlens describes only {len(lengths)}'
    if cu_seqlens[0] != 0:
        return f'cu_seqlens must start at 0, but starts at {cu_seqlens[0]}'
    if min(lengths) < 0:
        index = lengths.index(min(lengths))
        return f'cu_seqlens must never decrease, but goes from {cu_seqlens[index]} to {cu_seqlens[index + 1]}'
    if cu_seqlens[-1] > tokens:
        return f'cu_seqlens must end within the {tokens} tokens of the batch, but ends at {cu_seqlens[-1]}'
    if max_seqlen < max(lengths):
        return f'max_seqlen must cover the longest sequence, which has {max(lengths)} tokens, but is {max_seqlen}'
    for length in lengths:
        if length % length_multiple != 0:
            return f'context parallelism needs every length to be a multiple of {length_multiple}, but one is {length}'
    return None
