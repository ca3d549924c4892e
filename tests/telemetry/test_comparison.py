"""The comparison of ranks finds the right ones in simulated times, for more ranks than a test can start."""

import numpy as np
import pytest

from swift_guard.telemetry.comparison import FIELDS, Comparison, RankInfo

STAGES = 2
GROUPS_PER_STAGE = 8
RANKS_PER_GROUP = 2
RANKS_PER_STAGE = GROUPS_PER_STAGE * RANKS_PER_GROUP
RANKS = STAGES * RANKS_PER_STAGE
STEPS = 40
SHARE_OF_STEP = {
    'around_model': 0.02,
    'embedding_and_head': 0.02,
    'layers': 0.25,
    'attention_kernel': 0.03,
    'backward': 0.68,
}


def as_column(factors_by_rank):
    """Return a factor for each rank, as [rank, 1]. Ranks that are not listed get 1."""
    factors = np.ones((RANKS, 1))
    for rank, factor in (factors_by_rank or {}).items():
        factors[rank] = factor
    return factors


def find_slow_ranks(seed=0, device=None, data=None, tokens=None, layers=(8, 8), distinct=None, counts_distinct=True):
    """Simulate a job, and return the ranks, cause and factor of each finding.

    `device`, `data` and `tokens` map ranks to factors. `layers` is each stage's number of layers. The members of a
    group have the same samples, and wait for each other. In a job that shares prefixes, `distinct` maps ranks to the
    fraction of their tokens that the decoder computes.
    """
    rng = np.random.default_rng(seed)
    rank_infos = []
    for rank in range(RANKS):
        stage = rank // RANKS_PER_STAGE
        rank_infos.append(RankInfo(f'host-{rank // 8}', stage, rank // RANKS_PER_GROUP, ['dense'] * layers[stage]))

    lengths_in_stage = rng.lognormal(6, 0.9, (GROUPS_PER_STAGE, STEPS, 8)).repeat(RANKS_PER_GROUP, 0)
    lengths = np.concatenate([lengths_in_stage] * STAGES) * as_column(tokens)[..., None]
    fields = {
        'micro_batches': 8,
        'positions': lengths.sum(-1),
        'attention': (lengths**2).sum(-1),
        'between_steps': 1e-3,
    }
    computed = fields['positions'] * as_column(distinct)
    fields['distinct_positions'] = computed if counts_distinct else fields['positions']

    work = (0.1 + computed / 5e3 + fields['attention'] / 1e8) * rng.lognormal(0, 0.05, (RANKS, STEPS))
    depth = np.array([len(info.layers) / 8 for info in rank_infos])[:, None]
    rank_slowdown = as_column(device)
    group_slowdown = rank_slowdown.reshape(-1, RANKS_PER_GROUP).max(1).repeat(RANKS_PER_GROUP)[:, None]
    for part, share in SHARE_OF_STEP.items():
        # In a part with collectives, every rank takes as long as the slowest member of its group.
        slowdown = rank_slowdown if part in ('around_model', 'attention_kernel') else group_slowdown
        fields[part] = work * share * slowdown
        if part in ('layers', 'backward'):
            fields[part] *= depth
    fields['data'] = work * (as_column(data) - 0.99)

    steps = np.stack([np.broadcast_to(fields[name], (RANKS, STEPS)) for name in FIELDS], -1)
    slow_ranks = Comparison(steps, rank_infos).slow_ranks()
    return [(slow.ranks, slow.cause, round(float(slow.factor), 1)) for slow in slow_ranks]


def test_long_tailed_lengths_make_no_rank_look_slow():
    for seed in range(100):
        assert find_slow_ranks(seed) == []


@pytest.mark.parametrize(
    'fault, expected',
    [
        ({'device': {21: 1.3}}, ([21], 'device', 1.3)),
        ({'device': dict.fromkeys(range(16), 1.3)}, (list(range(16)), 'device', 1.3)),
        ({'data': {4: 1.5}}, ([4], 'data', 1.5)),
        ({'layers': (6, 10)}, (list(range(16, 32)), 'pipeline', 1.6)),
    ],
    ids=['rank', 'stage', 'loader', 'split'],
)
def test_each_cause(fault, expected):
    assert find_slow_ranks(**fault) == [expected]


def test_more_tokens_are_not_blamed_on_the_device():
    slow = find_slow_ranks(tokens=dict.fromkeys((2, 3, 18, 19), 3.5))
    assert [(ranks, cause) for ranks, cause, _ in slow] == [([2, 3], 'lengths'), ([18, 19], 'lengths')]


FEWER_REPEATS = {**dict.fromkeys(range(RANKS), 0.5), **dict.fromkeys((2, 3, 18, 19), 0.75)}


def test_a_rank_whose_batches_repeat_less_is_not_slow():
    for seed in range(20):
        assert find_slow_ranks(seed, distinct=FEWER_REPEATS) == []
    by_all_tokens = find_slow_ranks(distinct=FEWER_REPEATS, counts_distinct=False)
    assert [(ranks, cause) for ranks, cause, _ in by_all_tokens] == [([2, 3], 'device'), ([18, 19], 'device')]


def test_a_slow_device_is_found_in_a_job_that_shares_prefixes():
    assert find_slow_ranks(device={21: 1.3}, distinct=FEWER_REPEATS) == [([21], 'device', 1.3)]


def named_with_experts_over_the_stage(seed, *, packed, between_steps=0.0, device=1.0, tokens=1.0, ranks=8):
    """Return the ranks that are named as slow in 200 steps of a job whose ranks all share their experts.

    The last rank spends `between_steps` more seconds between steps, and gets `tokens` times as many tokens. Rank 0's
    device takes `device` times as long.
    """
    rng = np.random.default_rng(seed)
    shape = (ranks, 200)
    lengths = rng.lognormal(np.log(1500), 0.9, (*shape, 2, 40 if packed else 1))
    lengths[-1] *= tokens
    overflow = (lengths.cumsum(-1) - 16384).clip(min=0)
    lengths = (lengths - overflow).clip(min=0)
    positions = lengths.sum(-1)
    attention = (lengths**2).sum(-1)
    speed = np.ones((ranks, 1, 1))
    speed[0] = device
    kernel = speed * np.maximum(0.25e-3, attention * 1.6e-11)  # a short sample takes the time of a launch
    layers = (48 * kernel + speed * (0.07 + positions * 2e-5)).max(0).sum(-1)
    pause = 1e-3 * rng.normal(1, 0.03, shape)
    pause[-1] += between_steps
    fields = {
        'micro_batches': 2,
        'positions': positions.sum(-1),
        'distinct_positions': positions.sum(-1),
        'attention': attention.sum(-1),
        'data': 1e-4,
        'between_steps': pause,
        'around_model': 2e-3 * rng.normal(1, 0.03, shape),
        'embedding_and_head': positions.sum(-1) * 1.5e-6,
        'layers': layers,
        'attention_kernel': kernel.sum(-1) * rng.normal(1, 0.03, shape),
        'backward': 3 * layers,
    }
    steps = np.stack([np.broadcast_to(fields[name], shape) for name in FIELDS], -1)
    rank_infos = [RankInfo('host', 0, 0, ['moe'] * 48)] * ranks
    named = set()
    for end in range(40, 201, 8):
        for slow in Comparison(steps[:, end - 40 : end], rank_infos).slow_ranks():
            if slow.cause == 'device':
                named.update(slow.ranks)
    return named


@pytest.mark.parametrize('packed', [False, True], ids=['ragged', 'packed'])
@pytest.mark.parametrize(
    'changes, expected',
    [
        ({}, set()),
        ({'between_steps': 0.001}, set()),
        ({'between_steps': 0.01}, set()),
        ({'between_steps': 0.01, 'ranks': 2}, set()),
        ({'between_steps': 0.001, 'tokens': 3}, set()),
        ({'between_steps': 0.001, 'tokens': 0.3}, set()),
        ({'between_steps': 0.01, 'device': 1.5}, {0}),
        ({'between_steps': 3}, {7}),
    ],
    ids=str,
)
def test_ranks_that_share_experts_are_compared_for_the_same_work(packed, changes, expected):
    for seed in range(5):
        assert named_with_experts_over_the_stage(seed, packed=packed, **changes) == expected
