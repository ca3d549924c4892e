"""The gradient norm counts every rank's part of the embedding."""

from tests.harness.auditing import flagged
from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_every_part_of_the_embedding(bench):
    layout = Configuration(tp=2)
    unpatched = bench.faults(layout, without('sharded-grad-norm'))
    assert ('grad_norm' in unpatched) == has_fault('sharded-grad-norm')
    assert 'gradients' not in unpatched
    assert not bench.faults(layout)

    unpatched_folder = bench.folder(layout, without('sharded-grad-norm'))
    assert ('sharded-grad-norm' in flagged(unpatched_folder)) == has_fault('sharded-grad-norm')
    assert 'sharded-grad-norm' not in flagged(bench.folder(layout))
