"""The rules for packed-sequence metadata that the kernels assume and do not check. Host tensors only."""

from itertools import pairwise

from swift_guard.upstream import Tensor


def broken_position_rule(position_ids: Tensor, tokens: int) -> str | None:
    if (shape := list(position_ids.shape)) != [1, tokens] or tokens == 0:
        return f'position ids must be one row with an id for each of its {tokens} tokens, not {shape}'
    if first := int(position_ids[0, 0]):
        return f'the first position id must be 0, not {first}'
    return None


def broken_boundary_rule(
    cu_seqlens: list[int], max_seqlen: int, tokens: int, samples: int = 1, length_multiple: int = 1
) -> str | None:
    """`length_multiple` is 2 x CP where context parallelism cuts each sequence into that many pieces."""
    lengths = [end - start for start, end in pairwise(cu_seqlens)]
    if len(lengths) < max(1, samples):
        return f'each of its {samples} samples must start a sequence, but cu_seqlens has only {len(lengths)}'
    if cu_seqlens[0] != 0:
        return f'cu_seqlens must start at 0, not {cu_seqlens[0]}'
    if min(lengths) < 0:
        return f'cu_seqlens must never fall, but does after entry {lengths.index(min(lengths))}'
    if cu_seqlens[-1] > tokens:
        return f'cu_seqlens must end within its {tokens} tokens, not at {cu_seqlens[-1]}'
    if max_seqlen < max(lengths):
        return f'max_seqlen must cover the longest sequence, {max(lengths)}, but is {max_seqlen}'
    if uneven := [length for length in lengths if length % length_multiple]:
        return f'context parallelism needs every length to be a multiple of {length_multiple}, not {uneven[0]}'
    return None
