"""The gradient norm counts a replicated matrix only once."""

from tests.harness.auditing import flagged
from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_a_replicated_lora_matrix_once(bench):
    layout = Configuration(tuner='lora', tp=2, sp=True)
    unpatched = bench.faults(layout, without('replicated-grad-norm'))
    assert ('grad_norm' in unpatched) == has_fault('replicated-grad-norm')
    assert 'gradients' not in unpatched
    assert not bench.faults(layout)

    unpatched_folder = bench.folder(layout, without('replicated-grad-norm'))
    assert ('replicated-grad-norm' in flagged(unpatched_folder)) == has_fault('replicated-grad-norm')
    assert 'replicated-grad-norm' not in flagged(bench.folder(layout))
