"""The gradient norm counts a replicated matrix only once."""

from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_a_replicated_lora_matrix_once(bench):
    layout = Configuration(tuner='lora', tp=2, sp=True)
    unpatched = bench.faults(layout, without('replicated-grad-norm'))
    assert ('grad_norm' in unpatched) == has_fault('replicated-grad-norm')
    assert 'gradients' not in unpatched
    assert not bench.faults(layout)
