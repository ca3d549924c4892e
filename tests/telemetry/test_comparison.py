"""The comparison on made-up times, for more ranks than a test can start."""

import numpy as np
import pytest

from swift_guard.telemetry.comparison import FIELDS, Comparison, Place

STAGES, TEAMS, MEMBERS, STEPS = 2, 8, 2, 40
PARTS = {'around': 0.02, 'ends': 0.02, 'layers': 0.25, 'kernel': 0.03, 'backward': 0.68}


def found(seed=0, device=None, data=None, tokens=None, layers=(8, 8)):
    """Each keyword maps ranks to factors. The members of a team share their tokens and wait for each other."""
    rng, count = np.random.default_rng(seed), STAGES * TEAMS * MEMBERS
    places = [
        Place(f'host-{rank // 8}', stage := rank // (TEAMS * MEMBERS), rank // MEMBERS, ['dense'] * layers[stage])
        for rank in range(count)
    ]

    def factors(given):
        return np.array([(given or {}).get(rank, 1.0) for rank in range(count)])[:, None]

    lengths = rng.lognormal(6, 0.9, (TEAMS, STEPS, 8)).repeat(MEMBERS, 0)[list(range(TEAMS * MEMBERS)) * STAGES]
    lengths *= factors(tokens)[..., None]
    fields = {'micro_batches': 8, 'positions': lengths.sum(-1), 'attention': (lengths**2).sum(-1), 'outside': 1e-3}
    depth = np.array([len(place.layers) / 8 for place in places])[:, None]
    work = (0.1 + fields['positions'] / 5e3 + fields['attention'] / 1e8) * rng.lognormal(0, 0.05, (count, STEPS))
    of_the_team = factors(device).reshape(-1, MEMBERS).max(1).repeat(MEMBERS)[:, None]
    for part, share in PARTS.items():
        speed = factors(device) if part in ('around', 'kernel') else of_the_team
        fields[part] = work * share * speed * (depth if part in ('layers', 'backward') else 1)
    fields['data'] = work * (factors(data) - 0.99)
    steps = np.stack([np.broadcast_to(fields[name], (count, STEPS)) for name in FIELDS], -1)
    return [(slow.ranks, slow.cause, round(float(slow.factor), 1)) for slow in Comparison(steps, places).slow()]


def test_long_tailed_lengths_name_none():
    assert [found(seed) for seed in range(100)] == [[]] * 100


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
    assert found(**fault) == [expected]


def test_more_tokens_are_not_blamed_on_the_device():
    slow = found(tokens=dict.fromkeys((2, 3, 18, 19), 3.5))
    assert [each[:2] for each in slow] == [([2, 3], 'lengths'), ([18, 19], 'lengths')]


def named_with_experts_over_the_stage(seed, *, packed, between_steps=0.0, device=1.0, tokens=1.0, ranks=8):
    """Return the ranks that 200 steps name, where all ranks share their experts and so wait for each other.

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
    outside = 1e-3 * rng.normal(1, 0.03, shape)
    outside[-1] += between_steps
    fields = {
        'micro_batches': 2,
        'positions': positions.sum(-1),
        'attention': attention.sum(-1),
        'data': 1e-4,
        'outside': outside,
        'around': 2e-3 * rng.normal(1, 0.03, shape),
        'ends': positions.sum(-1) * 1.5e-6,
        'layers': layers,
        'kernel': kernel.sum(-1) * rng.normal(1, 0.03, shape),
        'backward': 3 * layers,
    }
    steps = np.stack([np.broadcast_to(fields[name], shape) for name in FIELDS], -1)
    places = [Place('host', 0, 0, ['moe'] * 48)] * ranks
    named = set()
    for end in range(40, 201, 8):
        for slow in Comparison(steps[:, end - 40 : end], places).slow():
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
