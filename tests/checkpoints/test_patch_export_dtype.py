"""An export in float32 keeps the weights exactly."""

import pytest
from safetensors.numpy import load_file

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.saved_forms import export
from tests.harness.tensors import read_checkpoint, worst_difference
from tests.harness.training import without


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


@pytest.mark.parametrize('megatron', [long(True), long(False)], ids=['megatron export', 'swift export'])
def test_a_conversion_to_mcore_and_back_is_exact(tiny, tmp_path, megatron):
    model = tiny('qwen3')
    export({**model, 'to_mcore': True, 'output_dir': tmp_path / 'mcore'}, megatron=megatron).succeeded()
    back = {'mcore_model': tmp_path / 'mcore', 'to_hf': True, 'output_dir': tmp_path / 'back'}
    export(back, megatron=megatron).succeeded()
    assert worst_difference(read_checkpoint(tmp_path / 'back'), read_checkpoint(model['model']))[0] == 0
    assert (tmp_path / 'back/generation_config.json').exists()


@pytest.mark.long
def test_fp16_can_still_be_requested(tiny, tmp_path):
    export({**tiny('qwen3'), 'to_hf': True, 'fp16': True, 'output_dir': tmp_path / 'half'}, megatron=True).succeeded()
    assert dtypes(tmp_path / 'half') == {'float16'}
