"""A frozen router keeps its bias, and a trained router's bias is still updated."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.routers import bias_changes, model_with_router_biases
from tests.harness.training import train, without

UPDATED = pytest.approx(1e-3, rel=1e-2)  # Megatron's default update rate
FIRST_ROUTER = {'freeze_parameters_regex': r'layers\.0\.mlp\.router'}


@pytest.fixture(scope='module')
def job(sft, tmp_path_factory):
    return {**sft, **model_with_router_biases(tmp_path_factory.mktemp('glm')), 'train_iters': 1}


@pytest.mark.parametrize(
    'freezing, ranks',
    [
        (FIRST_ROUTER, 1),
        long({'freeze_parameters': 'decoder.layers.0', 'expert_model_parallel_size': 2}, 2),
        long({'freeze_parameters_ratio': 0.5}, 1),
    ],
    ids=['regex', 'prefix-ep', 'ratio'],
)
def test_only_the_trained_routers_bias_moves(job, tmp_path, freezing, ranks):
    flags = {**job, **freezing}
    unpatched = train(flags, tmp_path / 'unpatched', ranks=ranks, env=without('frozen-router-bias'))
    assert bias_changes(job, unpatched) == [UPDATED, UPDATED]
    assert bias_changes(job, train(flags, tmp_path / 'patched', ranks=ranks)) == [0, UPDATED]
    assert 'decoder.layers.0.mlp.router' in flagged(unpatched)['frozen-router-bias']
    assert 'frozen-router-bias' not in flagged(tmp_path / 'patched')
