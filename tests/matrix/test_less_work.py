"""Shared prefixes and kept activations train the same model in each layout that they accept, and with less work."""

import pytest

from tests.harness.layer_work import layer_work
from tests.harness.training import FAST, SHARED
from tests.matrix.configurations import covering

pytestmark = pytest.mark.long

SHARING = [each for each in covering() if each.cp == 1 and each.batching != 'padded']
FULLY_RECOMPUTED = [each for each in covering() if each.recompute == 'full']
# For the tiny models, this is room for some of a stage's layers in most layouts, and for all of them in the others.
SOME_KEPT = {'SWIFT_GUARD_KEEP_ACTIVATIONS': '2MiB'}


def work_per_sample_copy(bench, configuration, env):
    """Return the layers' work relative to one rank's, which has no option on and recomputes nothing."""
    work = layer_work(bench.folder(configuration, env))
    if not configuration.sp:
        work /= configuration.tp  # each of these ranks counts all tokens
    return work / layer_work(bench.folder(configuration.on_one_rank))


@pytest.mark.parametrize('configuration', SHARING, ids=str)
def test_sharing(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, SHARED)
    assert 'Common prefixes are computed once' in prefix_bench.output(configuration, SHARED)
    if configuration.recompute != 'full':
        assert work_per_sample_copy(prefix_bench, configuration, SHARED) < 0.95


@pytest.mark.parametrize('configuration', FULLY_RECOMPUTED, ids=str)
def test_keeping(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, SOME_KEPT)


@pytest.mark.parametrize('configuration', [each for each in SHARING if each in FULLY_RECOMPUTED], ids=str)
def test_all_options_together(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, FAST)
    assert 'Common prefixes are computed once' in prefix_bench.output(configuration, FAST)
