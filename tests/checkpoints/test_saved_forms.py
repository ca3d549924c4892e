"""Whatever is saved or exported has the trainer's own loss in transformers, and the dtype that was asked for."""

import json

import pytest
from safetensors import safe_open

from tests.harness.saved_forms import evaluations, export, loss_in_transformers, validated
from tests.harness.training import BF16, train

pytestmark = pytest.mark.long


def dtypes(folder):
    """Return the dtypes of the saved tensors, and the dtype that config.json states."""
    files = [safe_open(path, 'numpy') for path in folder.glob('*.safetensors')]
    stored = {file.get_slice(name).get_dtype() for file in files for name in file.keys()}  # noqa: SIM118
    return stored, json.loads((folder / 'config.json').read_text())['dtype']


@pytest.mark.parametrize('family', ['llama', 'qwen3_moe', 'qwen3_5_moe'])
@pytest.mark.parametrize('tuner', ['full', 'lora'])
def test_an_exported_mcore_checkpoint(sft, tiny, tmp_path, family, tuner):
    flags = validated({**sft, **tiny(family), 'tuner_type': tuner, 'save_safetensors': False}, tmp_path)
    run = train({**flags, 'tensor_model_parallel_size': 2, 'sequence_parallel': True}, tmp_path / 'run', ranks=2)
    if tuner == 'full':
        source = {'mcore_model': run.checkpoint(2)}
    else:
        source = {'mcore_adapter': run.checkpoint(2), 'merge_lora': True}
    export_flags = {
        **source,
        'to_hf': True,
        'output_dir': tmp_path / 'out',
        'torch_dtype': 'float32',
        'bf16': False,
        'fp16': False,
    }
    export({**export_flags, **tiny(family)}, megatron=True).succeeded()
    assert evaluations(run) == [pytest.approx(loss_in_transformers(flags, tmp_path / 'out'), rel=1e-5)]
    assert dtypes(tmp_path / 'out') == ({'F32'}, 'float32')


@pytest.mark.parametrize('tuner, folder', [('full', 'checkpoint-2'), ('lora', 'checkpoint-2-merged')])
def test_bf16_from_an_fp32_model(sft, tmp_path, tuner, folder):
    flags = validated({**sft, **BF16, 'tuner_type': tuner}, tmp_path)
    run = train(flags, tmp_path, ranks=2)
    assert evaluations(run) == [pytest.approx(loss_in_transformers(flags, tmp_path / folder), rel=2e-3)]
    assert dtypes(tmp_path / folder) == ({'BF16'}, 'bfloat16')


@pytest.mark.parametrize('family', ['qwen3', 'qwen3_5'])
def test_an_adapter_and_what_swift_export_makes_of_it(sft, tiny, tmp_path, family):
    flags = validated(
        {**sft, **tiny(family), 'tuner_type': 'lora', 'modules_to_save': ['word_embeddings', 'output_layer']}, tmp_path
    )
    run = train(flags, tmp_path / 'run')
    export(
        {'adapters': run.checkpoint(2), 'merge_lora': True, 'output_dir': tmp_path / 'out'}, megatron=False
    ).succeeded()
    losses = [loss_in_transformers(flags, folder) for folder in (run.checkpoint(2), tmp_path / 'out')]
    assert losses == pytest.approx(evaluations(run) * 2, rel=1e-5)
