"""muse-lora: the merged model has the loss that Megatron computes with the adapter."""

import pytest

from tests.harness import architectures, config_models, datasets
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without


def _save_model(folder):
    model = config_models.make_model('muse_glimmer', {'outer.image_token_id': 268})
    model.save_pretrained(folder)
    architectures._save_processor(model.config, folder)


def _losses_after_one_step(flags, folder, **options):
    """Return the second step's loss, and transformers' loss on the same rows with the first step's saved model."""
    run = train(flags, folder, **options)
    merged = f'{run.checkpoint(1)}-merged'
    return run.losses[1], config_models.first_step({**flags, 'model': merged})['loss'][0]


def test_the_lora_of_o_proj(tmp_path):
    in_process(_save_model, tmp_path / 'model')
    flags = {
        **EXACT,
        **architectures.NEEDED_FLAGS['muse_glimmer'],
        'model': tmp_path / 'model',
        'model_type': 'muse_glimmer',
        'template': 'chatml',
        'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', 2 * datasets.chat_rows(4)),
        'tuner_type': 'lora',
        'merge_lora': True,
        'lr': 1e-2,
        'train_iters': 2,
        'save_steps': 1,
    }
    in_megatron, in_transformers = _losses_after_one_step(flags, tmp_path / 'unpatched', env=without('muse-lora'))
    assert in_megatron != pytest.approx(in_transformers, rel=1e-4)
    assert 'muse-lora' in flagged(tmp_path / 'unpatched')

    in_megatron, in_transformers = _losses_after_one_step(flags, tmp_path / 'patched')
    assert in_megatron == pytest.approx(in_transformers, rel=1e-5)
    assert 'muse-lora' not in flagged(tmp_path / 'patched')
