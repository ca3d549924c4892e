from itertools import accumulate

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_guard.attention.varlen import broken_boundary_rule, broken_position_rule

seeded = settings(derandomize=True, database=None, deadline=None)
lengths = st.lists(st.integers(1, 500), min_size=1, max_size=30)
positive = st.integers(1, 500)


def ends(lengths):
    return [0, *accumulate(lengths)]


@seeded
@given(lengths, st.sampled_from([1, 4, 8]), st.integers(0, 9))
def test_sound_metadata_passes(lengths, multiple, slack):
    lengths = [length * multiple for length in lengths]
    assert (
        broken_boundary_rule(ends(lengths), max(lengths) + slack, sum(lengths) + slack, len(lengths), multiple) is None
    )
    assert broken_position_rule(np.concatenate([np.arange(n) for n in lengths])[None], sum(lengths)) is None


@seeded
@given(lengths, positive)
def test_each_fault_is_named(lengths, error):
    cu, longest, tokens = ends(lengths), max(lengths), sum(lengths)
    assert 'must start at 0' in broken_boundary_rule([end + error for end in cu], longest, tokens + error)
    assert 'must never fall' in broken_boundary_rule([*cu, tokens - error], longest, tokens)
    assert 'must end within' in broken_boundary_rule(cu, longest, tokens - error)
    assert 'must cover the longest' in broken_boundary_rule(cu, longest - error, tokens)
    assert 'must start a sequence' in broken_boundary_rule(cu, longest, tokens, len(lengths) + error)
    assert 'multiple of 4' in broken_boundary_rule(ends([4 * n + 1 for n in lengths]), 9999, 99999, 1, 4)
    assert 'first position id' in broken_position_rule(np.arange(tokens)[None] + error, tokens)
    assert 'one row' in broken_position_rule(np.arange(tokens + error)[None], tokens)
    assert 'one row' in broken_position_rule(np.zeros((3, 1, tokens)), tokens)


@seeded
@given(st.lists(st.integers(-2, 8), max_size=5), st.integers(0, 8), st.integers(0, 8))
def test_metadata_passes_exactly_when_a_kernel_would_read_each_token_once(cu, max_seqlen, tokens):
    spans = [(cu[i], cu[i + 1]) for i in range(len(cu) - 1)]
    read = [token for start, end in spans for token in range(start, min(end, start + max_seqlen))]
    safe = bool(spans) and cu[0] == 0 and 0 <= cu[-1] <= tokens and read == list(range(cu[-1])) and cu == sorted(cu)
    assert (broken_boundary_rule(cu, max_seqlen, tokens) is None) == safe
