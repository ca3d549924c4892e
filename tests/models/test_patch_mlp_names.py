"""A saved GLM-4 has the `gate_up_proj` that transformers loads."""

import json

import pytest
from safetensors import safe_open

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.mlp_models import saved_loss, short_job
from tests.harness.saved_forms import evaluations, export
from tests.harness.training import train, without

OFF = without('mlp-names')
LORA = {'tuner_type': 'lora', 'merge_lora': True}
TP_2 = {'tensor_model_parallel_size': 2}


def trained_loss(run):
    return pytest.approx(evaluations(run)[-1], rel=2e-5)


def saved_names(folder):
    with safe_open(folder / 'model.safetensors', 'np') as saved:
        return set(saved.keys())


@pytest.mark.parametrize('model_type', ['glm4', long('glm4v')])
def test_a_saved_model_has_the_trained_loss(sft, tmp_path, model_type):
    flags = short_job(model_type, sft, tmp_path)
    unpatched = train(flags, tmp_path / 'unpatched', env=OFF)
    assert saved_loss(flags, unpatched.checkpoint(2)) != trained_loss(unpatched)
    assert 'mlp.gate_proj.weight' in flagged(unpatched)['mlp-names']

    # A job that starts from the faulty checkpoint, and does not move, saves the same model under the right names.
    repair = {**flags, 'model': unpatched.checkpoint(2), 'lr': 1e-12, 'save_missing_weights': True}
    patched = train(repair, tmp_path / 'patched')
    assert saved_loss(flags, patched.checkpoint(2)) == trained_loss(unpatched)
    assert saved_names(patched.checkpoint(2)) == saved_names(flags['model'])
    assert 'mlp-names' not in flagged(patched)


@pytest.mark.long
@pytest.mark.parametrize(
    'model_type, targets', [('glm4', 'all-linear'), ('glm4v', 'all-linear'), ('glm4v', 'linear_fc1')]
)
def test_an_adapter_and_its_merged_copy_have_the_trained_loss(sft, tmp_path, model_type, targets):
    flags = {**short_job(model_type, sft, tmp_path), **LORA, **TP_2, 'target_modules': targets}
    run = train(flags, tmp_path / 'run', ranks=2)
    assert saved_loss(flags, run.checkpoint(2)) == trained_loss(run)
    assert saved_loss(flags, tmp_path / 'run/checkpoint-2-merged') == trained_loss(run)
    assert 'gate_up_proj' in json.loads((run.checkpoint(2) / 'adapter_config.json').read_text())['target_modules']


@pytest.mark.long
def test_a_joined_adapter_loads_under_tensor_parallelism(sft, tmp_path):
    flags = {**short_job('glm4', sft, tmp_path), **LORA, 'merge_lora': False}
    run = train(flags, tmp_path / 'run')
    reload = {**flags, **TP_2, 'adapters': run.checkpoint(2), 'finetune': True, 'lr': 1e-12, 'train_iters': 1}
    assert evaluations(train(reload, tmp_path / 'unpatched', ranks=2, env=OFF)) != [trained_loss(run)]
    assert evaluations(train(reload, tmp_path / 'patched', ranks=2)) == [trained_loss(run)]
    assert 'from --adapters over 2 ranks' in flagged(tmp_path / 'unpatched')['mlp-names']
    assert 'mlp-names' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_an_adapter_with_the_separate_names_is_merged_by_both_exports(sft, tmp_path):
    flags = {**short_job('glm4', sft, tmp_path), **LORA, 'merge_lora': False}
    run = train(flags, tmp_path / 'run', env=OFF)
    assert saved_loss(flags, run.checkpoint(2)) != trained_loss(run)
    assert 'mlp.gate_proj.lora_A' in flagged(run)['mlp-names']

    merge = {'adapters': run.checkpoint(2), 'merge_lora': True}
    export({**merge, 'output_dir': tmp_path / 'swift'}, megatron=False).succeeded()
    assert saved_loss(flags, tmp_path / 'swift') == trained_loss(run)
    in_megatron = {**merge, 'to_hf': True, 'bf16': False, 'fp16': False, 'output_dir': tmp_path / 'megatron'}
    export(in_megatron, megatron=True).succeeded()
    # The export may round the weights to half precision.
    assert saved_loss(flags, tmp_path / 'megatron') == pytest.approx(evaluations(run)[-1], rel=5e-4)


@pytest.mark.long
def test_the_trained_tensors_are_loaded_from_a_checkpoint_with_both_names(sft, tmp_path):
    flags = short_job('glm4', sft, tmp_path)
    run = train({**flags, 'save_missing_weights': True}, tmp_path / 'run', env=OFF)
    reload = {**flags, 'model': run.checkpoint(2), 'lr': 1e-12, 'train_iters': 1}
    assert evaluations(train(reload, tmp_path / 'unpatched', env=OFF)) != [trained_loss(run)]
    assert evaluations(train(reload, tmp_path / 'patched')) == [trained_loss(run)]
    assert 'has both formats of' in flagged(run)['mlp-names']
    assert 'The base model has both' in flagged(tmp_path / 'unpatched')['mlp-names']
    assert 'mlp-names' not in flagged(tmp_path / 'patched')
