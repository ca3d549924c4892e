"""A bf16 job does not round the routers' biases."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.routers import bias_changes, model_with_router_biases
from tests.harness.training import BF16, train, without


def test_a_bias_changes_only_by_its_update(sft, tmp_path):
    model = model_with_router_biases(tmp_path / 'model')
    flags = {**sft, **BF16, **model, 'train_iters': 1, 'freeze_parameters': 'decoder.layers.0'}

    unpatched = bias_changes(flags, train(flags, tmp_path / 'unpatched', env=without('router-bias-precision')))
    assert min(unpatched) > 5e-3

    frozen, trained = bias_changes(flags, train(flags, tmp_path / 'patched'))
    assert frozen == 0
    assert trained == pytest.approx(1e-3, rel=1e-2)
    assert 'stores those biases in fp32' in flagged(tmp_path / 'unpatched')['router-bias-precision']
    assert 'router-bias-precision' not in flagged(tmp_path / 'patched')
