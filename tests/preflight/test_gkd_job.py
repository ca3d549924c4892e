"""`rehearse` and `verify` compare one step of a GKD job with transformers, and check nothing else of it."""

import json

import pytest

from swift_guard.preflight.job import PP, TP
from tests.harness import architectures, datasets, long
from tests.harness.checking import command, details, report, swift_guard, unwrapped
from tests.harness.ranks import in_process
from tests.harness.training import OFFLINE, without

# The two vocabulary sizes of Qwen2.5.
SMALLER = 151_936
LARGER = 152_064
PATCH_OFF = without('teacher-vocabulary')
NOTHING_CHECKED = {
    'format_version': 1,
    'ok': False,
    'not_checked': 'GKD jobs need a rollout engine or other processes beside their ranks, and this check cannot start '
    'those.',
    'faults': [],
    'warnings': [],
}


@pytest.fixture
def gkd(tmp_path):
    """Return a function that gives the flags of an on-policy GKD job. Its models have real sizes and no weights."""

    def flags(student_size, teacher_size, teacher_type='qwen2', **changes):
        student_config = {**architectures.QWEN2_7B, 'vocab_size': student_size}
        teacher_config = {**architectures.CONFIGS[teacher_type], 'vocab_size': teacher_size}
        student = in_process(architectures.build, 'qwen2', tmp_path / 'student', student_config)
        teacher = in_process(architectures.build, teacher_type, tmp_path / 'teacher', teacher_config)
        prompts = [{'messages': row['messages'][:1]} for row in datasets.chat_rows(8)]
        return {
            **OFFLINE,
            **student,
            'rlhf_type': 'gkd',
            'teacher_model': teacher['model'],
            'dataset': datasets.write_jsonl(tmp_path / 'prompts.jsonl', prompts),
            'lmbda': 1,
            'use_vllm': True,
            'vllm_mode': 'colocate',
            TP: 2,
            **changes,
        }

    return flags


def rehearse(flags, env=None):
    return report('rehearse', flags, '--max-ranks', 2, ranks=4, env=env)


def assert_agrees_but_is_not_checked(result):
    assert list(details(result, 'ok')) == ['transformers'], str(result)
    assert 'only the check `transformers` runs' in result['not_checked']
    assert 'Generation was not rehearsed' in result['not_checked']


@pytest.mark.parametrize(
    'student_size, teacher_size, changes, symptom',
    [
        long(SMALLER, LARGER, {PP: 2}, 'The gradients of ', id='larger'),
        long(LARGER, SMALLER, {'beta': 1, 'temperature': 2, 'sft_alpha': 0.3}, 'The gradients of ', id='smaller'),
        long(SMALLER, LARGER, {'beta': 0.2, 'gkd_logits_topk': 20}, 'not finite', id='best-tokens'),
    ],
)
def test_a_teacher_with_another_vocabulary(gkd, student_size, teacher_size, changes, symptom):
    flags = gkd(student_size, teacher_size, **changes)
    patched = rehearse(flags)
    assert_agrees_but_is_not_checked(patched)
    assert patched['layout'] == 'TP 2, DP 1'
    small_teacher_size = 576 if teacher_size > student_size else 448
    assert f"the teacher's vocabulary from {teacher_size:,} to {small_teacher_size}" in patched['changed']

    unpatched = rehearse(flags, PATCH_OFF)
    assert 'not_checked' not in unpatched, str(unpatched)
    fault = details(unpatched)['transformers']
    assert symptom in fault
    assert f"The cause is the teacher's vocabulary, which has {teacher_size:,} tokens" in fault
    assert '`teacher-vocabulary`' in fault
    assert 'Generation was not rehearsed' in unpatched['warnings'][0]


@pytest.mark.long
def test_equal_vocabularies_agree_without_the_patch(gkd):
    words = command(gkd(LARGER, LARGER), ranks=2)
    code, output = swift_guard('rehearse', '--max-ranks', 2, *words, env=PATCH_OFF)
    assert code == 3, output
    assert output.startswith('2 CPU ranks: TP 2, DP 1')
    assert 'ok transformers: The loss, the gradients of ' in unwrapped(output)
    assert 'NOT CHECKED For a GKD job, only the check `transformers` runs' in output
    assert 'FAULT' not in output


@pytest.mark.long
def test_verify_with_lora_and_a_teacher_of_another_architecture(gkd):
    changes = {TP: 1, 'tuner_type': 'lora', 'beta': 0, 'gkd_logits_topk': 1000, 'sft_alpha': 0.5}
    result = report('verify', gkd(SMALLER, SMALLER, 'qwen3_moe', **changes), nodes=2)
    assert_agrees_but_is_not_checked(result)
    assert '--gkd_logits_topk from 1000 to 512' in result['changed']
    assert 'teacher-vocabulary' in result['patches']


@pytest.mark.long
def test_other_gkd_jobs_get_no_check(sft, tmp_path):
    flags = {**sft, 'rlhf_type': 'gkd', 'teacher_model': sft['model']}
    assert report('plan', flags) == NOTHING_CHECKED

    (tmp_path / 'config.json').write_text(json.dumps({'model_type': 'not-yet-invented'}))
    for changes in (
        {'teacher_model': 'an-organisation/a-model'},
        {'teacher_model': tmp_path},
        {'model': tmp_path / 'missing'},
        {'teacher_model_server': 'http://127.0.0.1:1'},
    ):
        assert report('rehearse', {**flags, **changes}) == NOTHING_CHECKED, changes
