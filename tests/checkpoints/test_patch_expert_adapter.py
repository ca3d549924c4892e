import pytest

from tests.harness.saved_forms import evaluations, export, loss_in_transformers, validated
from tests.harness.training import train, without


def test_swift_export_merges_the_experts(sft, tiny, tmp_path):
    flags = validated(
        {**sft, **tiny('qwen3_5_moe'), 'tuner_type': 'lora', 'merge_lora': False, 'mtp_num_layers': 1}, tmp_path
    )
    run = train(flags, tmp_path / 'run')
    for name, env in (('stock', without('expert-adapter')), ('patched', None)):
        words = {'adapters': run.checkpoint(2), 'merge_lora': True, 'output_dir': tmp_path / name}
        said = export(words, megatron=False, env=env).succeeded().output
        agrees = evaluations(run) == [pytest.approx(loss_in_transformers(flags, tmp_path / name), rel=1e-5)]
        assert agrees == ('no MTP layers' in said) == (name == 'patched')
