import pytest

from tests.harness.training import without
from tests.matrix.configurations import Configuration


@pytest.mark.parametrize(
    'layout, wrong',
    [
        (Configuration('hybrid-dense', tp=2, sp=True), 'input_layernorm'),
        (Configuration('hybrid-dense', tuner='lora', tp=2, sp=True), 'linear_attn'),
        (Configuration('hybrid-dense', tp=2), 'linear_attn.norm'),
    ],
    ids=str,
)
def test_each_gradient_is_summed_once(bench, layout, wrong):
    error, name = bench.faults(layout, without('gated-delta-gradients'))['gradients']
    assert wrong in name
    assert error > 0.3
    assert not bench.faults(layout)
