"""Shared prefixes and kept activations train the same model in each layout that they accept, and with less work."""

import re

import pytest

from tests.harness.layer_work import layer_work
from tests.harness.training import FAST, SHARED
from tests.matrix.configurations import covering

pytestmark = pytest.mark.long

SHARING = [each for each in covering() if each.cp == 1 and each.batching != 'padded']
FULLY_RECOMPUTED = [each for each in covering() if each.recompute == 'full']


def work_per_sample_copy(bench, configuration, env):
    """Return the layers' work relative to one rank's, which has no option on and recomputes nothing."""
    work = layer_work(bench.folder(configuration, env))
    if not configuration.sp:
        work /= configuration.tp  # each of these ranks counts all tokens
    return work / layer_work(bench.folder(configuration.on_one_rank))


def kept_layers(output):
    return int(re.search(r'kept activations have saved (\d+) of', output)[1])


@pytest.mark.parametrize('configuration', SHARING, ids=str)
def test_sharing(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, SHARED)
    assert 'Common prefixes are computed once' in prefix_bench.output(configuration, SHARED)
    if configuration.recompute != 'full':
        assert work_per_sample_copy(prefix_bench, configuration, SHARED) < 0.95


@pytest.mark.parametrize('configuration', FULLY_RECOMPUTED, ids=str)
def test_keeping(prefix_bench, configuration):
    """The budget starts at about two of the tiny layers for each micro-batch in flight, and grows if none is kept."""
    mebibytes = 8 if configuration.model.startswith('hybrid') else 1
    mebibytes *= {'none': 1, 'virtual': 4}.get(configuration.pp, 2)
    for size in (mebibytes, 2 * mebibytes, 4 * mebibytes):
        env = {'SWIFT_GUARD_KEEP_ACTIVATIONS': f'{size}MiB'}
        assert not prefix_bench.faults(configuration, env)
        if kept_layers(prefix_bench.output(configuration, env)):
            return
    pytest.fail('No layer was kept.')


@pytest.mark.parametrize('configuration', [each for each in SHARING if each in FULLY_RECOMPUTED], ids=str)
def test_all_options_together(prefix_bench, configuration):
    assert not prefix_bench.faults(configuration, FAST)
    assert 'Common prefixes are computed once' in prefix_bench.output(configuration, FAST)
    assert kept_layers(prefix_bench.output(configuration, FAST)) > 0
