"""A saved MoE adapter gives the trainer's loss in PEFT, or the job warns."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.mlp_models import saved_loss, short_job
from tests.harness.saved_forms import evaluations, export
from tests.harness.training import train, without

LORA = {'tuner_type': 'lora', 'merge_lora': False}
WARNING = "PEFT will leave out the saved adapter's LoRA for "
FAILED_TRIAL = 'A trial failed'


def trained_loss(run):
    return pytest.approx(evaluations(run)[-1], rel=2e-5)


def test_peft_loads_the_dense_layers_and_shared_experts(sft, tmp_path):
    flags = {**short_job('glm4_moe', sft, tmp_path), **LORA}
    unpatched = train(flags, tmp_path / 'unpatched', env=without('adapter-targets'))
    assert saved_loss(flags, unpatched.checkpoint(2)) != trained_loss(unpatched)

    patched = train(flags, tmp_path / 'patched')
    assert saved_loss(flags, patched.checkpoint(2)) == trained_loss(patched)
    assert WARNING not in patched.job.output
    assert 'adapter-targets' in flagged(unpatched)
    assert 'adapter-targets' not in flagged(patched)


@pytest.mark.long
@pytest.mark.parametrize(
    'model_type, more_flags',
    [
        ('hy_v3', {}),
        ('minimax_m2', {}),
        ('glm4v_moe', {}),
        ('qwen3_omni_moe', {}),
        ('qwen3_omni_moe', {'freeze_vit': False, 'freeze_aligner': False}),
        ('qwen3_moe', {'target_modules': 'linear_fc1'}),
        ('qwen2_moe', {'target_modules': ['all-linear', 'all-router']}),
        ('glm4_moe', {'target_modules': 'linear_fc2'}),
        ('deepseek_v2', {}),
        ('deepseek_v3', {}),
        ('glm4_moe_lite', {}),
        ('dots1', {}),
        ('ernie4_5_moe', {}),
        ('qwen3_next', {}),
        ('olmoe', {}),
    ],
)
def test_peft_loads_all_of_the_adapter(sft, tmp_path, model_type, more_flags):
    flags = {**short_job(model_type, sft, tmp_path), **LORA, **more_flags}
    run = train(flags, tmp_path / 'run')
    assert WARNING not in run.job.output
    assert FAILED_TRIAL not in run.job.output
    assert saved_loss(flags, run.checkpoint(2)) == trained_loss(run)


@pytest.mark.long
def test_applied_rslora_and_dropout_give_the_trained_loss(sft, tmp_path):
    flags = {**short_job('glm4_moe', sft, tmp_path), **LORA, 'use_rslora': True, 'expert_model_parallel_size': 2}
    run = train(flags, tmp_path / 'run', ranks=2, env={'SWIFT_GUARD_LORA_FLAGS': 'apply'})
    assert saved_loss(flags, run.checkpoint(2)) == trained_loss(run)


@pytest.mark.long
def test_megatron_export_corrects_an_earlier_adapter(sft, tmp_path):
    flags = {**short_job('glm4_moe', sft, tmp_path), **LORA}
    run = train(flags, tmp_path / 'run', env=without('adapter-targets'))
    export_flags = {'adapters': run.checkpoint(2), 'to_hf': True, 'merge_lora': False, 'output_dir': tmp_path / 'new'}
    export(export_flags, megatron=True).succeeded()
    # The export may round the weights to half precision.
    assert saved_loss(flags, tmp_path / 'new') == pytest.approx(evaluations(run)[-1], rel=5e-4)
    assert 'adapter-targets' in flagged(run)
    assert 'adapter-targets' not in flagged(tmp_path / 'new')


@pytest.mark.long
def test_the_job_warns_once_of_what_peft_cannot_load(sft, tmp_path):
    flags = {**short_job('qwen3_vl_moe', sft, tmp_path), **LORA, 'save_steps': 1}
    output = train(flags, tmp_path / 'run').job.succeeded().output
    assert output.count(f'{WARNING}mlp.experts.*.down_proj, mlp.experts.*.gate_up_proj, because') == 1
