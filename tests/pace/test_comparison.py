"""The comparison on made-up times, for more ranks than a test can start."""

import numpy as np
import pytest

from swift_guard.pace.comparison import FIELDS, Comparison, Place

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
