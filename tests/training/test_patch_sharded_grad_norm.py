from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration


def test_the_norm_counts_every_part_of_the_embedding(bench):
    layout = Configuration(tp=2)
    stock = bench.faults(layout, without('sharded-grad-norm'))
    assert ('grad_norm' in stock) == has_fault('sharded-grad-norm')
    assert 'gradients' not in stock
    assert not bench.faults(layout)
