"""Qwen3-VL-MoE's fused experts are loaded in either layout, and saved in one that transformers reads."""

import pytest
from safetensors.numpy import load_file, save_file

from tests.harness.auditing import flagged
from tests.harness.mlp_models import saved_loss, short_job
from tests.harness.saved_forms import evaluations
from tests.harness.training import train, without

OFF = without('expert-layout')
NOT_MOVING = {'lr': 1e-12, 'train_iters': 1}
SAVE_WARNING = 'so they are saved as [expert, out, in]'
LOAD_WARNING = 'but transformers 5 does not'


def transpose_experts(folder):
    """Change a model from the layout of transformers 5 to the published one."""
    weights = load_file(folder / 'model.safetensors')
    for name, weight in weights.items():
        if '.experts.' in name:
            weights[name] = weight.transpose(0, 2, 1).copy()
    save_file(weights, folder / 'model.safetensors', metadata={'format': 'pt'})


def test_a_model_that_transformers_has_saved_is_loaded(sft, tmp_path):
    flags = {**short_job('qwen3_vl_moe', sft, tmp_path), **NOT_MOVING}
    right = pytest.approx(saved_loss(flags, flags['model']), rel=2e-5)
    assert evaluations(train(flags, tmp_path / 'unpatched', env=OFF)) != [right]
    assert 'stores its experts as [expert, out, in]' in flagged(tmp_path / 'unpatched')['expert-layout']

    patched = train(flags, tmp_path / 'patched')
    assert evaluations(patched) == [right]
    assert saved_loss(flags, patched.checkpoint(1)) == right
    assert SAVE_WARNING not in patched.job.output
    assert 'expert-layout' not in flagged(patched)


@pytest.mark.long
@pytest.mark.parametrize(
    'expert_size, is_published, layout',
    [
        (24, True, {}),
        (24, False, {'tensor_model_parallel_size': 2, 'expert_tensor_parallel_size': 2, 'sequence_parallel': True}),
        (16, False, {'expert_model_parallel_size': 2}),  # gate_up_proj is square
        (32, True, {}),  # down_proj is square
    ],
)
def test_each_layout_is_loaded_and_saved(sft, tmp_path, expert_size, is_published, layout):
    flags = {**short_job('qwen3_vl_moe', sft, tmp_path, moe_intermediate_size=expert_size), **NOT_MOVING, **layout}
    right = pytest.approx(saved_loss(flags, flags['model']), rel=2e-5)
    if is_published:
        transpose_experts(flags['model'])

    run = train(flags, tmp_path / 'run', ranks=2 if layout else 1)
    assert evaluations(run) == [right]
    assert saved_loss(flags, run.checkpoint(1)) == right
    is_square = expert_size != 24
    assert (SAVE_WARNING in run.job.output) == is_square
    assert (LOAD_WARNING in run.job.output) == (is_square and is_published)
    assert 'expert-layout' not in flagged(run)


@pytest.mark.long
def test_transformers_misreads_the_square_experts_of_an_unpatched_save(sft, tmp_path):
    flags = {**short_job('qwen3_vl_moe', sft, tmp_path, moe_intermediate_size=16), **NOT_MOVING}
    right = pytest.approx(saved_loss(flags, flags['model']), rel=2e-5)
    transpose_experts(flags['model'])
    run = train(flags, tmp_path / 'run', env=OFF)
    assert evaluations(run) == [right]
    assert saved_loss(flags, run.checkpoint(1)) != right
    assert flagged(run)['expert-layout'] == 'The model has hidden_size=32 and moe_intermediate_size=16.'
