"""`swift export` merges the LoRA of fused experts, and of the layers that PEFT would skip."""

import numpy as np
import pytest

from tests.harness.adapter_models import embedding_job, lora_job
from tests.harness.auditing import flagged
from tests.harness.mlp_models import saved_loss, short_job
from tests.harness.saved_forms import evaluations, export, loss_in_transformers, validated
from tests.harness.tensors import read_checkpoint
from tests.harness.training import train, without


def test_swift_export_merges_the_experts(sft, tiny, tmp_path):
    flags = validated(
        {**sft, **tiny('qwen3_5_moe'), 'tuner_type': 'lora', 'merge_lora': False, 'mtp_num_layers': 1}, tmp_path
    )
    run = train(flags, tmp_path / 'run')

    def merge(name, env=None):
        """Return the output of `swift export`, and the merged model's loss."""
        export_flags = {'adapters': run.checkpoint(2), 'merge_lora': True, 'output_dir': tmp_path / name}
        output = export(export_flags, megatron=False, env=env).succeeded().output
        return output, loss_in_transformers(flags, tmp_path / name)

    output, loss = merge('unpatched', without('expert-adapter'))
    assert evaluations(run) != [pytest.approx(loss, rel=1e-5)]
    assert 'no MTP layers' not in output

    output, loss = merge('patched')
    assert evaluations(run) == [pytest.approx(loss, rel=1e-5)]
    assert 'no MTP layers' in output
    assert 'expert-adapter' in flagged(tmp_path / 'unpatched')
    assert 'expert-adapter' not in flagged(tmp_path / 'patched')


@pytest.mark.long
@pytest.mark.parametrize('model_type', ['glm4_moe', 'qwen3_vl_moe', 'gpt_oss'])
def test_swift_export_merges_all_of_an_earlier_adapter(sft, tmp_path, model_type):
    flags = {**short_job(model_type, sft, tmp_path), 'tuner_type': 'lora', 'merge_lora': False}
    run = train(flags, tmp_path / 'run', env=without('adapter-targets'))
    merge = {'adapters': run.checkpoint(2), 'merge_lora': True}

    export({**merge, 'output_dir': tmp_path / 'unpatched'}, megatron=False, env=without('expert-adapter')).succeeded()
    assert evaluations(run) != [pytest.approx(saved_loss(flags, tmp_path / 'unpatched'), rel=2e-5)]

    output = export({**merge, 'output_dir': tmp_path / 'patched'}, megatron=False).succeeded().output
    assert evaluations(run) == [pytest.approx(saved_loss(flags, tmp_path / 'patched'), rel=2e-5)]
    assert 'PEFT cannot load' not in output
    assert 'expert-adapter' in flagged(tmp_path / 'unpatched')
    assert 'expert-adapter' not in flagged(tmp_path / 'patched')


@pytest.mark.long
@pytest.mark.parametrize(
    'model_type, changes, lora_bias', [('qwen2_vl', {}, 'none'), ('internvl', {'model_type': 'qwen2'}, 'all')]
)
def test_swift_export_merges_an_adapter_with_the_checkpoints_names(sft, tmp_path, model_type, changes, lora_bias):
    flags = {**lora_job(model_type, sft, tmp_path, changes), 'lora_bias': lora_bias}
    run = train(flags, tmp_path / 'run', env=without('adapter-names'))
    merge = {'adapters': run.checkpoint(2), 'merge_lora': True}

    export({**merge, 'output_dir': tmp_path / 'unpatched'}, megatron=False, env=without('expert-adapter')).succeeded()
    assert evaluations(run) != [pytest.approx(loss_in_transformers(flags, tmp_path / 'unpatched'), rel=2e-5)]

    output = export({**merge, 'output_dir': tmp_path / 'patched'}, megatron=False).succeeded().output
    assert evaluations(run) == [pytest.approx(loss_in_transformers(flags, tmp_path / 'patched'), rel=2e-5)]
    assert 'PEFT cannot load' not in output
    # Only a difference in the language model's LoRA can be read from an export, and PEFT loads that of InternVL.
    assert ('expert-adapter' in flagged(tmp_path / 'unpatched')) == (model_type == 'qwen2_vl')
    assert 'expert-adapter' not in flagged(tmp_path / 'patched')
    assert 'adapter-names' in flagged(run)


@pytest.mark.long
def test_swift_export_merges_an_adapter_of_qwen3_embedding(sft, tmp_path):
    flags = embedding_job(sft, tmp_path)
    run = train({**flags, 'merge_lora': True}, tmp_path / 'run')
    assert "PEFT will leave out the saved adapter's LoRA for " in run.job.succeeded().output
    name = 'layers.0.mlp.down_proj.weight'
    trained = read_checkpoint(run.output_dir / 'checkpoint-2-merged')[name]

    def merged_weight(folder, env=None):
        merge = {'adapters': run.checkpoint(2), 'merge_lora': True, 'output_dir': folder}
        export(merge, megatron=False, env=env).succeeded()
        return next(weight for key, weight in read_checkpoint(folder).items() if key.endswith(name))

    assert not np.allclose(merged_weight(tmp_path / 'unpatched', without('expert-adapter')), trained, atol=1e-6)
    assert np.allclose(merged_weight(tmp_path / 'patched'), trained, atol=1e-6)
    assert 'expert-adapter' in flagged(tmp_path / 'unpatched')
    assert 'expert-adapter' not in flagged(tmp_path / 'patched')
