"""llama4-images: Llama 4 trains on images in fp32, with the loss of transformers."""

import pytest

from tests.harness import architectures, config_models, datasets, reference
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without


def _save_model(folder):
    model = config_models.make_model('llama4', {'outer.image_token_index': 268})
    model.save_pretrained(folder)
    architectures._save_processor(model.config, folder)


def _loss_in_transformers(flags):
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(flags['model'], dtype=torch.float32)
    [row] = reference.encode(flags)
    tokens = {name: torch.tensor([row[name]]) for name in ('input_ids', 'labels')}
    with torch.no_grad():
        return model(**tokens, pixel_values=row['pixel_values'].float(), use_cache=False).loss.item()


def test_an_image_in_fp32(tmp_path):
    in_process(_save_model, tmp_path / 'model')
    flags = {
        **EXACT,
        **architectures.NEEDED_FLAGS['llama4'],
        'model': tmp_path / 'model',
        'model_type': 'llama4',
        'template': 'llama4',
        'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.image_rows(1, tmp_path)),
        'train_iters': 1,
        'micro_batch_size': 1,
        'global_batch_size': 1,
        'max_length': 512,
    }
    unpatched = train(flags, tmp_path / 'unpatched', env=without('llama4-images'))
    assert 'to have the same dtype' in unpatched.job.errors[0]

    patched = train(flags, tmp_path / 'patched')
    assert patched.losses == pytest.approx([in_process(_loss_in_transformers, flags)], rel=1e-5)
