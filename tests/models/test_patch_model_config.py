"""model-config: the job and `plan` warn of a config key that Megatron does not follow."""

import pytest

from tests.harness import checking, config_models
from tests.harness.architectures import NEEDED_FLAGS
from tests.harness.auditing import flagged
from tests.harness.training import train, without

ANY_WARNING = 'Megatron trains another model than transformers loads'
CLIP_WARNING = 'clip_qkv=0.5. Megatron does not clip the queries, keys and values.'


@pytest.fixture(scope='module')
def clipped(data, tmp_path_factory):
    return config_models.one_step('olmoe', tmp_path_factory.mktemp('olmoe'), data['chat'], clip_qkv=0.5)


def config_warnings_of_plan(flags, **sizes):
    report = checking.report('plan', flags, **sizes)
    assert report['faults'] == []
    return [warning for warning in report['warnings'] if ANY_WARNING in warning]


def test_the_job_warns_and_is_not_changed(clipped, tmp_path):
    unpatched = train(clipped, tmp_path / 'unpatched', env=without('model-config'))
    assert unpatched.losses != pytest.approx(config_models.first_step(clipped)['loss'], rel=1e-4)
    assert ANY_WARNING not in unpatched.job.output
    assert 'clip_qkv=0.5' in flagged(unpatched)['model-config']

    patched = train(clipped, tmp_path / 'patched')
    assert patched.job.output.count(CLIP_WARNING) == 1
    assert patched.losses == unpatched.losses
    assert 'model-config' in flagged(patched)  # a warning corrects nothing


def test_plan_warns(clipped):
    [warning] = config_warnings_of_plan(clipped)
    assert CLIP_WARNING in warning


@pytest.mark.long
def test_a_chunk_is_warned_of_only_if_a_sample_can_cross_it(data, tmp_path):
    flags = config_models.one_step('llama4', tmp_path, data['chat'], attention_chunk_size=128)
    flags = {**flags, **NEEDED_FLAGS['llama4'], 'attention_backend': 'auto', 'context_parallel_size': 2}
    assert config_warnings_of_plan({**flags, 'max_length': 128}, ranks=2) == []

    [warning] = config_warnings_of_plan({**flags, 'max_length': 129}, ranks=2)
    assert 'attention_chunk_size=128' in warning
    assert 'Pass --context_parallel_size 1, or keep --max_length at 128 or below.' in warning
