"""`swift export` merges the LoRA of fused experts."""

import pytest

from tests.harness.saved_forms import evaluations, export, loss_in_transformers, validated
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
