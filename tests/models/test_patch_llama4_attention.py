"""llama4-attention: long samples get Llama 4's chunks and temperature."""

import pytest

from tests.conformance.config_keys import EQUAL, ROW_LENGTH, WARNED, sweep
from tests.harness import config_models
from tests.harness.architectures import NEEDED_FLAGS
from tests.harness.auditing import flagged
from tests.harness.backends import NEW_TE
from tests.harness.reference import assert_matches
from tests.harness.training import train, without
from tests.models.planned import flagged_before_training


@pytest.fixture(scope='module')
def llama4(data, tmp_path_factory):
    """Return the flags of one padded step on a Llama 4 whose chunks and temperature begin at 16 tokens."""
    keys = {'attention_chunk_size': 16, 'floor_scale': 16}
    flags = config_models.one_step('llama4', tmp_path_factory.mktemp('llama4'), data['chat'], **keys)
    return {**flags, **NEEDED_FLAGS['llama4']}


def test_long_samples(llama4, tmp_path):
    in_transformers = config_models.first_step(llama4)

    unpatched = train(llama4, tmp_path / 'unpatched', env=without('llama4-attention'))
    assert unpatched.losses != pytest.approx(in_transformers['loss'], rel=1e-4)
    assert 'attention_chunk_size=16' in unpatched.job.output
    assert 'attn_temperature_tuning=true and floor_scale=16' in unpatched.job.output
    assert 'attention_chunk_size=16 and floor_scale=16' in flagged(unpatched)['llama4-attention']

    patched = train(llama4, tmp_path / 'patched')
    assert_matches(patched, in_transformers)
    assert 'Megatron trains another model' not in patched.job.output
    assert 'llama4-attention' not in flagged(patched)


@pytest.mark.long
@pytest.mark.parametrize('key', ['attention_chunk_size=16', 'floor_scale=16', 'rope_parameters: longrope'])
def test_each_key_alone(key, tmp_path):
    assert sweep('llama4', tmp_path / 'off', [key], env=without('llama4-attention'))[key].result == WARNED
    assert 'llama4-attention' in flagged_before_training({'model': tmp_path / 'off/model', 'max_length': ROW_LENGTH})
    assert sweep('llama4', tmp_path / 'on', [key])[key].result == EQUAL


@pytest.mark.long
def test_on_two_pipeline_stages(llama4, tmp_path):
    run = train({**llama4, 'pipeline_model_parallel_size': 2}, tmp_path, ranks=2)
    assert_matches(run, config_models.first_step(llama4))


@pytest.mark.long
def test_on_transformer_engines_own_attention(llama4, backend, tmp_path):
    assert_matches(backend(NEW_TE).train(llama4, tmp_path), config_models.first_step(llama4))
