"""The rules for packed-sequence metadata accept valid metadata, and name each kind of error."""

from itertools import accumulate, pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_guard.attention.varlen import find_boundary_error, find_position_error

seeded = settings(derandomize=True, database=None, deadline=None)
sequence_lengths = st.lists(st.integers(1, 500), min_size=1, max_size=30)
positive = st.integers(1, 500)


def boundaries(lengths):
    return [0, *accumulate(lengths)]


@seeded
@given(sequence_lengths, st.sampled_from([1, 4, 8]), st.integers(0, 9))
def test_valid_metadata_passes(lengths, multiple, slack):
    lengths = [length * multiple for length in lengths]
    max_seqlen = max(lengths) + slack
    tokens = sum(lengths) + slack
    assert find_boundary_error(boundaries(lengths), max_seqlen, tokens, len(lengths), multiple) is None

    position_ids = np.concatenate([np.arange(length) for length in lengths])[None]
    assert find_position_error(position_ids, sum(lengths)) is None


@seeded
@given(sequence_lengths, positive)
def test_each_error_is_named(lengths, error):
    cu_seqlens = boundaries(lengths)
    longest = max(lengths)
    tokens = sum(lengths)
    assert 'must start at 0' in find_boundary_error([end + error for end in cu_seqlens], longest, tokens + error)
    assert 'must never decrease' in find_boundary_error([*cu_seqlens, tokens - error], longest, tokens)
    assert 'must end within' in find_boundary_error(cu_seqlens, longest, tokens - error)
    assert 'must cover the longest' in find_boundary_error(cu_seqlens, longest - error, tokens)
    assert 'must start a sequence' in find_boundary_error(cu_seqlens, longest, tokens, samples=len(lengths) + error)

    odd_lengths = [4 * length + 1 for length in lengths]
    assert 'multiple of 4' in find_boundary_error(boundaries(odd_lengths), 9999, 99999, length_multiple=4)

    assert 'first position id' in find_position_error(np.arange(tokens)[None] + error, tokens)
    assert 'one row' in find_position_error(np.arange(tokens + error)[None], tokens)
    assert 'one row' in find_position_error(np.zeros((3, 1, tokens)), tokens)


def kernel_reads_each_token_once(cu_seqlens, max_seqlen, tokens):
    """Return whether a kernel that trusts the metadata stays in bounds, and reads each sequence's tokens once."""
    if len(cu_seqlens) < 2 or cu_seqlens != sorted(cu_seqlens):
        return False
    if cu_seqlens[0] != 0 or cu_seqlens[-1] > tokens:
        return False

    tokens_read = []
    for start, end in pairwise(cu_seqlens):
        tokens_read += range(start, min(end, start + max_seqlen))
    return tokens_read == list(range(cu_seqlens[-1]))


@seeded
@given(st.lists(st.integers(-2, 8), max_size=5), st.integers(0, 8), st.integers(0, 8))
def test_metadata_passes_exactly_when_a_kernel_would_read_each_token_once(cu_seqlens, max_seqlen, tokens):
    passes = find_boundary_error(cu_seqlens, max_seqlen, tokens) is None
    assert passes == kernel_reads_each_token_once(cu_seqlens, max_seqlen, tokens)
