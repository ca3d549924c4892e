import json
import shutil

import pytest

from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.gradients import capture_first_gradients


def without_linear_attention(model, folder):
    """Which megatron-core 0.16 cannot split."""
    from safetensors.numpy import load_file, save_file

    shutil.copytree(model, folder)
    config = json.loads((folder / 'config.json').read_text())
    config['text_config'].update(num_hidden_layers=1, full_attention_interval=1, layer_types=['full_attention'])
    (folder / 'config.json').write_text(json.dumps(config))
    weights = load_file(folder / 'model.safetensors')
    others = {name: array for name, array in weights.items() if 'language_model.layers.' not in name}
    layer = {name.replace('layers.1.', 'layers.0.'): array for name, array in weights.items() if 'l.layers.1.' in name}
    save_file({**others, **layer}, folder / 'model.safetensors', metadata={'format': 'pt'})
    return folder


@pytest.mark.parametrize('method', ['sft', 'dpo'])
def test_the_gradient_does_not_depend_on_the_cut(bench, tmp_path, method):
    flags = {**bench.job_flags('hybrid-dense', method, 'full'), 'mtp_num_layers': 1, 'train_iters': 1}
    flags['model'] = without_linear_attention(flags['model'], tmp_path / 'model')

    def gradients(name, shards, env=None):
        layout = {**flags, 'context_parallel_size': shards}
        return train(layout, tmp_path / name, capture_first_gradients, ranks=shards, env=env).job.succeeded().results[0]

    expected = gradients('whole', 1)
    assert worst_difference(gradients('stock', 2, without('mtp-context-parallel')), expected)[0] > 1e-2
    assert worst_difference(gradients('patched', 2), expected)[0] < 1e-4
