"""config-keys: Megatron follows the keys that mcore-bridge does not pass on."""

import pytest

from tests.conformance.config_keys import EQUAL, NO_EFFECT, REFUSED, UNCHANGED, WARNED, sweep
from tests.harness import config_models, long
from tests.harness.auditing import flagged
from tests.harness.reference import assert_matches
from tests.harness.releases import needs
from tests.harness.training import train, without
from tests.models.planned import flagged_before_training

WINDOW_WARNING = 'sliding_window=16. Megatron attends to all earlier tokens'
NEEDS_SWIGLU_LIMIT = needs('transformers.models.gpt_oss.configuration_gpt_oss:GptOssConfig.swiglu_limit')


@pytest.fixture(scope='module')
def windowed(data, tmp_path_factory):
    """Return the flags of one step on a Qwen3 whose second layer has a sliding window of 16 tokens."""
    keys = {'use_sliding_window': True, 'sliding_window': 16, 'max_window_layers': 1}
    return config_models.one_step('qwen3', tmp_path_factory.mktemp('windowed'), data['chat'], **keys)


def test_a_sliding_window(windowed, tmp_path):
    in_transformers = config_models.first_step(windowed)

    unpatched = train(windowed, tmp_path / 'unpatched', env=without('config-keys'))
    assert unpatched.losses != pytest.approx(in_transformers['loss'], rel=1e-4)
    assert WINDOW_WARNING in unpatched.job.output
    assert 'sliding_window=16 in 1 of its 2 layers' in flagged(unpatched)['config-keys']

    patched = train(windowed, tmp_path / 'patched')
    assert_matches(patched, in_transformers)
    assert WINDOW_WARNING not in patched.job.output
    assert 'config-keys' not in flagged(patched)


@pytest.mark.long
def test_context_parallelism_runs_without_the_window_and_warns(windowed, tmp_path):
    run = train({**windowed, 'context_parallel_size': 2}, tmp_path, ranks=2)
    assert WINDOW_WARNING in run.job.succeeded().output
    assert 'Keep --max_length at 16 or below.' in run.job.output
    assert 'sliding_window=16' in flagged(run)['model-config']


@pytest.mark.long
def test_a_window_that_no_sample_reaches_is_left_out(data, tmp_path):
    keys = {'use_sliding_window': True, 'sliding_window': 256, 'max_window_layers': 0}
    flags = config_models.one_step('qwen3', tmp_path / 'model', data['chat'], **keys)
    output = train({**flags, 'max_length': 256}, tmp_path / 'run').job.succeeded().output
    assert ' window_size=None' in output
    assert 'Megatron trains another model' not in output
    assert 'config-keys' not in flagged_before_training({**flags, 'max_length': 256})


@pytest.mark.parametrize(
    'model_type, key, without_the_patch',
    [
        long('llama', 'hidden_act="gelu"', WARNED),
        long('llama', 'rope_parameters: longrope', WARNED),
        long('glm4', 'rope_parameters: partial_rotary_factor', WARNED),
        long('qwen2_5_omni', 'tie_word_embeddings=true', WARNED),
        pytest.param('gpt_oss', 'swiglu_limit=0.5', WARNED, marks=[pytest.mark.long, NEEDS_SWIGLU_LIMIT]),
        long('llama4', 'no_rope_layers=[0, 1, 1, 1]', WARNED),
        long('qwen3_vl', 'rope_parameters: no mrope_interleaved', WARNED),
        long('minimax_m2', UNCHANGED, WARNED),
        long('qwen3_moe', 'mlp_only_layers=[1]', REFUSED),
        long('qwen3_next', 'layer_types=["full_attention", "linear_attention"]', REFUSED),
    ],
)
def test_other_keys(model_type, key, without_the_patch, tmp_path):
    outcomes = sweep(model_type, tmp_path / 'unpatched', [key], env=without('config-keys'))
    unpatched = outcomes[key]
    assert unpatched.result == without_the_patch, unpatched

    *_, last = outcomes.values()  # the folder holds the model of the last variation
    is_flagged = 'config-keys' in flagged_before_training({'model': tmp_path / 'unpatched/model'})
    assert is_flagged == (last.result == WARNED)

    patched = sweep(model_type, tmp_path / 'patched', [key])[key]
    assert patched.result in (EQUAL, NO_EFFECT), patched
