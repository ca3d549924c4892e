"""missing-head: a checkpoint without lm_head starts with the loss that transformers computes, or the job warns."""

import json

import pytest

from tests.harness import architectures, config_models
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without

NO_HEAD = 'The checkpoint has no lm_head.weight'


def _save_tied_internvl(folder):
    """Save an InternVL whose outer config ties the weights, and whose language model's config does not."""
    model = config_models.make_model('internvl', {'outer.tie_word_embeddings': True, 'outer.image_token_id': 268})
    model.save_pretrained(folder)
    architectures._save_processor(model.config, folder)


@pytest.fixture
def internvl(data, tmp_path):
    folder = tmp_path / 'model'
    in_process(_save_tied_internvl, folder)
    model = {'model': folder, 'model_type': 'internvl', 'template': 'internvl_hf'}
    return {**EXACT, **model, 'dataset': data['chat'], 'train_iters': 1}


def zero_output_layer():
    """A setup: uninitialised memory can hold anything, so give the output layer known values before each load."""
    from mcore_bridge.bridge import GPTBridge

    load_weights = GPTBridge.load_weights

    def zero_and_load(self, mg_models, *args, **kwargs):
        for name, parameter in mg_models[-1].named_parameters():
            if name.endswith('output_layer.weight'):
                parameter.data.zero_()
        return load_weights(self, mg_models, *args, **kwargs)

    GPTBridge.load_weights = zero_and_load


def test_the_embedding_is_loaded_as_the_output_layer(internvl, tmp_path):
    in_transformers = config_models.first_step(internvl)['loss']

    unpatched = train(internvl, tmp_path / 'unpatched', zero_output_layer, env=without('missing-head'))
    assert unpatched.losses != pytest.approx(in_transformers, rel=1e-3)
    assert 'The base model has no lm_head.weight' in flagged(unpatched)['missing-head']

    patched = train(internvl, tmp_path / 'patched', zero_output_layer)
    assert patched.losses == pytest.approx(in_transformers, rel=1e-5)
    assert NO_HEAD in patched.job.output
    assert 'missing-head' not in flagged(patched)


@pytest.mark.long
def test_a_head_that_no_config_ties_is_reported(internvl, tmp_path):
    config_file = internvl['model'] / 'config.json'
    config_file.write_text(json.dumps({**json.loads(config_file.read_text()), 'tie_word_embeddings': False}))
    run = train(internvl, tmp_path / 'patched', zero_output_layer)
    assert 'so the output layer is not loaded' in run.job.succeeded().output
    assert 'tie_word_embeddings=false and no lm_head.weight' in flagged(run)['missing-head']
