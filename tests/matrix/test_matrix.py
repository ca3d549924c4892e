"""Each layout trains the same model as one rank and as transformers. `make matrix` runs them all."""

import pytest

from swift_guard.patches import PATCHES
from tests.harness.training import LEAN, PRECOMPUTED, without
from tests.matrix import table
from tests.matrix.configurations import Configuration, allowed, covering, pairs

# With the regression tests' layouts, these use each value of each axis.
QUICK = [
    Configuration('tied', 'sft', 'full', pp='uneven', cp=2, batching='packing', recompute='selective'),
    Configuration('moe', 'dpo', 'full', dp=2, ep=2, batching='padded', optimizer='plain'),
    Configuration('hybrid-mtp', 'dpo', 'lora', pp='virtual', recompute='full', optimizer='offload'),
]
# Without that one, stock cannot offload in fp32 at all, which would hide its other faults.
STOCK = without(*(patch.name for patch in PATCHES if patch.name != 'fp32-optimizer-shards'))
OPTIONS = {**LEAN, **PRECOMPUTED}


@pytest.mark.parametrize('configuration', QUICK, ids=str)
def test_layout(bench, configuration):
    assert not bench.faults(configuration)
    assert not bench.faults(configuration, OPTIONS)


@pytest.mark.long
@pytest.mark.parametrize('configuration', covering(), ids=str)
def test_every_layout(bench, configuration):
    columns = zip(table.COLUMNS, (STOCK, None, OPTIONS), strict=True)
    table.store(configuration, **{name: bench.differences(configuration, env) for name, env in columns})
    test_layout(bench, configuration)


def test_the_matrix_covers_every_allowed_pair():
    assert len(set(covering())) >= 60
    assert set().union(*map(pairs, covering())) == set().union(*map(pairs, allowed()))
