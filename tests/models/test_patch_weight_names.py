"""A job warns of tensors that no weight took, and of saved weights that transformers would not load."""

import shutil
import time
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.saved_forms import export
from tests.harness.training import FP32, train, without

UNUSED = 'No weight took'
MISSING = 'transformers would draw them at random'
WRONG_SHAPE = 'have a wrong shape'
HOMELESS = 'has no module for'
AS_EXPECTED = 'have the names and shapes that transformers expects'


def with_tensors(flags, folder, *names):
    """Return the flags with a copy of their model, which also has these tensors."""
    shutil.copytree(flags['model'], folder)
    tensors = load_file(folder / 'model.safetensors')
    any_tensor = next(iter(tensors.values()))
    tensors.update({name: any_tensor.copy() for name in names})
    save_file(tensors, folder / 'model.safetensors', {'format': 'pt'})
    return {**flags, 'model': folder}


def save_wrongly():
    """Save the MLPs' up projections under another name, and the final norm without its last value."""
    from mcore_bridge.utils import StreamingSafetensorSaver

    add_tensor = StreamingSafetensorSaver.add_tensor

    def add_wrongly(self, name, tensor):
        if name == 'model.norm.weight' and tensor is not None:
            tensor = tensor[:-1]
        add_tensor(self, name.replace('mlp.up_proj', 'mlp.w3'), tensor)

    StreamingSafetensorSaver.add_tensor = add_wrongly


def report_random_state():
    import random

    import numpy as np
    import torch

    return lambda: [torch.rand(1).item(), random.random(), np.random.random()]


def lines_with(job, text):
    return [line for line in job.succeeded().output.splitlines() if text in line]


def assert_no_alarm(job):
    for alarm in (UNUSED, MISSING, WRONG_SHAPE, HOMELESS, 'weight-names has failed'):
        assert lines_with(job, alarm) == []


def test_lost_weights_are_named_and_the_job_is_unchanged(sft, tmp_path):
    flags = with_tensors(sft, tmp_path / 'model', 'model.layers.1.mlp.extra_bias')
    flags.update(tuner_type='lora', merge_lora=True, train_iters=2, save_steps=1)

    unpatched = train(flags, tmp_path / 'off', save_wrongly, report_random_state, env=without('weight-names'))
    assert_no_alarm(unpatched.job)
    assert 'model.layers.0.mlp.up_proj.weight (and 3 more like it)' in flagged(unpatched)['weight-names']

    patched = train(flags, tmp_path / 'on', save_wrongly, report_random_state)
    [unused] = lines_with(patched.job, UNUSED)
    assert 'model.layers.1.mlp.extra_bias' in unused
    [missing] = lines_with(patched.job, MISSING)  # only the first save is compared
    assert 'checkpoint-1-merged lacks 4 of the weights' in missing
    assert 'model.layers.0.mlp.up_proj.weight (and 3 more like it)' in missing
    assert 'model.layers.0.mlp.w3.weight' in missing
    [wrong_shape] = lines_with(patched.job, WRONG_SHAPE)
    assert 'model.norm.weight has the shape [31], not [32]' in wrong_shape
    [homeless] = lines_with(patched.job, HOMELESS)
    assert 'mlp.w3.lora_A.weight' in homeless

    assert patched.losses == unpatched.losses
    assert patched.job.results == unpatched.job.results
    assert 'weight-names' in flagged(patched)  # a warning corrects nothing


@pytest.mark.long
def test_only_a_tensor_that_no_rank_took_is_named(sft, tiny, tmp_path):
    harmless = ['model.layers.0.self_attn.rotary_emb.inv_freq', 'model.layers.4.eh_proj.weight', 'model.layers.4.x']
    flags = with_tensors({**sft, **tiny('qwen3_moe')}, tmp_path / 'model', 'model.layers.3.mlp.gate.extra', *harmless)
    flags.update(train_iters=1, pipeline_model_parallel_size=2, expert_model_parallel_size=2)
    job = train(flags, tmp_path / 'run', ranks=4).job

    [unused] = lines_with(job, UNUSED)
    assert f'{UNUSED} 1 of the tensors' in unused
    assert 'model.layers.3.mlp.gate.extra' in unused
    assert len(lines_with(job, AS_EXPECTED)) == 1


@pytest.mark.long
def test_a_tensor_that_the_vision_tower_drops_is_named(vision_sft, tmp_path):
    flags = with_tensors(vision_sft, tmp_path / 'model', 'model.visual.blocks.0.extra')
    job = train({**flags, 'train_iters': 1, 'tuner_type': 'lora', 'merge_lora': True}, tmp_path / 'run').job
    [unused] = lines_with(job, UNUSED)  # The model's MTP layer is unused too, but that is harmless.
    assert f'{UNUSED} 1 of the tensors' in unused
    assert 'model.visual.blocks.0.extra' in unused
    assert lines_with(job, HOMELESS) == []
    assert len(lines_with(job, AS_EXPECTED)) == 1


@pytest.mark.long
def test_an_export_names_the_lora_that_its_flags_leave_out(sft, tiny, tmp_path):
    flags = {**sft, 'tuner_type': 'lora', 'merge_lora': False, 'train_iters': 1}
    adapter = train(flags, tmp_path / 'run').checkpoint(1)
    tensors = load_file(adapter / 'adapter_model.safetensors')
    tensors['base_model.model.lm_head.lora_A.weight'] = next(iter(tensors.values())).copy()
    copy = tmp_path / 'adapter'
    shutil.copytree(adapter, copy, ignore=shutil.ignore_patterns('swift_guard*'))
    save_file(tensors, copy / 'adapter_model.safetensors')

    job = export({**FP32, 'adapters': copy, 'to_hf': True, 'output_dir': tmp_path / 'merged'}, megatron=True)
    [unused] = lines_with(job, UNUSED)
    assert 'lm_head.lora_A.weight' in unused
    assert len(lines_with(job, AS_EXPECTED)) == 1


@pytest.mark.long
@pytest.mark.parametrize('family', ['qwen3', 'llama'], ids=['untied', 'tied'])
def test_a_reward_model_raises_no_alarm(dpo, tiny, tmp_path, family):
    job = train({**dpo, **tiny(family), 'rlhf_type': 'rm', 'train_iters': 1}, tmp_path).job
    assert_no_alarm(job)
    assert 'weight-names' not in flagged(tmp_path)
    assert len(lines_with(job, AS_EXPECTED)) == 1


@pytest.mark.long
def test_a_node_without_the_patch_does_not_hang_the_job(sft, tmp_path):
    flags = {**sft, 'train_iters': 1, 'pipeline_model_parallel_size': 2}
    job = train(
        flags, tmp_path, nodes=2, env=without('same-stack'), node_env={1: without('same-stack', 'weight-names')}
    )
    assert_no_alarm(job.job)


def compare_deepseek_v3():
    """Compare the 45,000 names of DeepSeek-V3 with transformers, then without one expert's tensor."""
    import transformers

    from swift_guard.models.meta_model import MetaModel

    start = time.process_time()
    model = MetaModel(transformers.DeepseekV3Config())
    shapes = {}
    for name, weight in model.model.state_dict().items():
        module, _, fused = name.rpartition('.')
        if not module.endswith('.experts'):
            shapes[name] = tuple(weight.shape)
            continue
        projections = ['down_proj'] if fused == 'down_proj' else ['gate_proj', 'up_proj']
        experts, rows, columns = weight.shape
        for expert in range(experts):
            for projection in projections:
                shapes[f'{module}.{expert}.{projection}.weight'] = (rows // len(projections), columns)
    complete = model.compare(shapes)
    seconds = time.process_time() - start

    del shapes['model.layers.9.mlp.experts.7.up_proj.weight']
    return SimpleNamespace(complete=complete, incomplete=model.compare(shapes), seconds=seconds)


@pytest.mark.long
def test_a_model_of_671b_parameters_is_compared_in_seconds():
    result = in_process(compare_deepseek_v3)
    assert result.complete.missing == set()
    assert result.complete.wrong_shapes == {}
    assert list(result.incomplete.wrong_shapes) == ['model.layers.9.mlp.experts.gate_up_proj']
    assert result.seconds < 30
