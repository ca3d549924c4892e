from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_loras_replicated_half_once(bench):
    layout = Configuration(tuner='lora', tp=2, sp=True)
    stock = bench.faults(layout, without('replicated-grad-norm'))
    assert ('grad_norm' in stock) == has_fault('replicated-grad-norm')
    assert 'gradients' not in stock
    assert not bench.faults(layout)
