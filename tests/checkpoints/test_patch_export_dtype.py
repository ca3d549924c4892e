"""An export in float32 keeps the weights exactly."""

import pytest
from safetensors.numpy import load_file

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.saved_forms import export
from tests.harness.tensors import read_checkpoint, worst_difference
from tests.harness.training import train, without


def dtypes(folder):
    return {str(tensor.dtype) for tensor in load_file(folder / 'model.safetensors').values()}


def test_float32_is_exported(tiny, tmp_path):
    flags = {**tiny('qwen3'), 'to_hf': True, 'torch_dtype': 'float32'}
    export({**flags, 'output_dir': tmp_path / 'unpatched'}, megatron=True, env=without('export-dtype')).succeeded()
    assert dtypes(tmp_path / 'unpatched') == {'float16'}
    assert 'export-dtype' in flagged(tmp_path / 'unpatched')

    export({**flags, 'output_dir': tmp_path / 'patched'}, megatron=True).succeeded()
    assert dtypes(tmp_path / 'patched') == {'float32'}
    assert 'export-dtype' not in flagged(tmp_path / 'patched')
    assert worst_difference(read_checkpoint(tmp_path / 'patched'), read_checkpoint(flags['model']))[0] == 0


@pytest.mark.parametrize(
    'family, megatron',
    [
        long('qwen3', True, id='megatron export'),
        pytest.param('qwen3', False, id='swift export'),
        long('qwen3_moe', False, id='swift export of a MoE'),
        long('qwen3_5_moe', False, id='swift export of a multimodal MoE'),
    ],
)
def test_a_conversion_to_mcore_and_back_is_exact(tiny, tmp_path, family, megatron):
    model = tiny(family)
    export({**model, 'to_mcore': True, 'output_dir': tmp_path / 'mcore'}, megatron=megatron).succeeded()
    back = {'mcore_model': tmp_path / 'mcore', 'to_hf': True, 'output_dir': tmp_path / 'back'}
    export(back, megatron=megatron).succeeded()
    # Without --mtp_num_layers, ms-swift builds no MTP layer.
    expected = {name: value for name, value in read_checkpoint(model['model']).items() if not name.startswith('mtp.')}
    assert worst_difference(read_checkpoint(tmp_path / 'back'), expected)[0] == 0
    assert (tmp_path / 'back/generation_config.json').exists()


@pytest.mark.long
def test_both_commands_merge_an_mcore_adapter_alike(sft, tiny, tmp_path):
    model = tiny('qwen3')
    export({**model, 'to_mcore': True, 'output_dir': tmp_path / 'mcore'}, megatron=True).succeeded()
    lora = {'tuner_type': 'lora', 'mcore_model': tmp_path / 'mcore', 'save_safetensors': False, 'lr': 1e-2}
    run = train({**sft, **lora}, tmp_path / 'run')
    run.job.succeeded()
    merging = {'mcore_adapter': run.checkpoint(5), 'to_hf': True}
    export({**merging, 'merge_lora': True, 'output_dir': tmp_path / 'megatron'}, megatron=True).succeeded()
    export({**merging, 'output_dir': tmp_path / 'swift'}, megatron=False).succeeded()
    merged = read_checkpoint(tmp_path / 'swift')
    assert worst_difference(merged, read_checkpoint(tmp_path / 'megatron'))[0] == 0
    assert worst_difference(merged, read_checkpoint(model['model']))[0] > 0


@pytest.mark.long
def test_fp16_can_still_be_requested(tiny, tmp_path):
    export({**tiny('qwen3'), 'to_hf': True, 'fp16': True, 'output_dir': tmp_path / 'half'}, megatron=True).succeeded()
    assert dtypes(tmp_path / 'half') == {'float16'}
