"""Each layout trains the same model as one rank and as transformers.

The long tests store their results, from which `python -m tests.matrix.table` writes the tables in the docs.
"""

import pytest

from swift_guard.patches import PATCHES
from tests.harness.auditing import audit_of
from tests.harness.backends import REAL_TE
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.training import BALANCED, LEAN, PRECOMPUTED, without
from tests.matrix import table
from tests.matrix.configurations import Configuration, allowed, covering, pairs

# With the regression tests' layouts, these use each value of each axis.
QUICK = [
    Configuration('tied', 'sft', 'full', pp='uneven', cp=2, batching='packing', recompute='selective'),
    Configuration('moe', 'dpo', 'full', dp=2, ep=2, batching='padded', optimizer='plain'),
    Configuration('hybrid-mtp', 'dpo', 'lora', pp='virtual', recompute='full', optimizer='offload'),
]
QUICK_ON_REAL_TE = [
    (OLD_TE, Configuration('moe', tp=2, sp=True, ep=2)),
    pytest.param(NEW_TE, Configuration('moe', tp=2, sp=True, ep=2), marks=pytest.mark.long),
    (NEW_TE, QUICK[0]),
]
# One patch stays on. Without it, ms-swift cannot offload in fp32 at all, which would hide its other faults.
UNPATCHED = without(*(patch.name for patch in PATCHES if patch.name != 'fp32-optimizer-shards'))
OPTIONS = {**LEAN, **PRECOMPUTED}


@pytest.mark.parametrize('configuration', QUICK, ids=str)
def test_layout(bench, configuration):
    assert not bench.faults(configuration)
    assert not bench.faults(configuration, OPTIONS)


@pytest.mark.parametrize('version, configuration', QUICK_ON_REAL_TE, ids=str)
def test_layout_on_real_te(bench, version, configuration):
    assert not bench.faults(configuration, kernels=version)


@pytest.mark.long
@pytest.mark.parametrize('configuration', covering(), ids=str)
def test_every_layout(bench, configuration):
    for column, env in (('stock', UNPATCHED), ('patched', None), ('options', OPTIONS)):
        table.store(configuration, column, bench.differences(configuration, env))
    test_layout(bench, configuration)


@pytest.mark.long
@pytest.mark.parametrize('configuration', covering(), ids=str)
def test_audit_asks_to_train_again_exactly_if_the_unpatched_run_differs(bench, configuration):
    """This test starts no job in a process that has run `test_every_layout` for the same configuration."""
    differences = bench.faults(configuration, UNPATCHED)
    assert 'crash' not in differences
    faults = audit_of(bench.folder(configuration, UNPATCHED))['faults']
    to_train_again = [fault for fault in faults if fault['remedy'] == 'train again']
    if differences:
        assert any(fault['certain'] for fault in to_train_again), differences
    else:
        assert not to_train_again


@pytest.mark.long
@pytest.mark.parametrize('configuration', [each for each in covering() if each.batching != 'packing'], ids=str)
def test_every_layout_balanced(ragged_bench, configuration):
    """The token budget is set, because the default budget leaves little room in so short a run."""
    env = {**OPTIONS, **BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 300 if configuration.method == 'dpo' else 150}
    if not ragged_bench.was_rebalanced(configuration, env):  # upstream's own assignment was the best within it
        env['SWIFT_GUARD_BALANCE_TOKENS'] *= 2
    table.store(configuration, 'balanced', ragged_bench.differences(configuration, env))
    assert not ragged_bench.faults(configuration, env)
    assert ragged_bench.was_rebalanced(configuration, env)


@pytest.mark.long
@pytest.mark.parametrize('version', REAL_TE)
@pytest.mark.parametrize('configuration', covering(), ids=str)
def test_every_layout_on_real_te(bench, version, configuration):
    table.store(configuration, version, bench.differences(configuration, kernels=version))
    test_layout_on_real_te(bench, version, configuration)


def test_the_matrix_covers_every_allowed_pair():
    assert len(set(covering())) >= 60
    assert set().union(*map(pairs, covering())) == set().union(*map(pairs, allowed()))
