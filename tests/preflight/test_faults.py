"""`plan` names the cause of a broken command, and values that fix it."""

import pytest

from swift_guard.preflight.job import EP, FIRST, PP, TP, VPP
from tests.harness.checking import command, report, swift_guard, unwrapped

# Each case has the model, the number of ranks, the changed flags and a part of the expected message. Any further items
# are remedies that must be among those offered.
BROKEN = {
    'unknown-flag': ('qwen3', 1, {'tensor_parallel_size': 2}, f'Did you mean --{TP}?'),
    'bad-choice': ('qwen3', 1, {'recompute_granularity': 'ful'}, "granularity: invalid choice: 'ful'"),
    'not-a-number': ('qwen3', 1, {'lr': '1e-5,'}, "--lr: invalid float value: '1e-5,'"),
    'no-model': ('qwen3', 1, {'model': '/no/such/folder'}, '--model /no/such/folder is not a folder'),
    'no-template': ('qwen3', 1, {'template': 'chat-ml'}, 'chat-ml'),
    'no-dataset': ('qwen3', 1, {'dataset': None}, 'Please input the training dataset'),
    'ranks': ('qwen3', 4, {TP: 3}, 'not divisible by 3', {TP: 2}, {TP: 4}),
    'heads': ('qwen3', 8, {TP: 8}, 'num_attention_heads (4)', {TP: 4}),
    'layers': ('qwen3', 3, {PP: 3}, 'num_layers', {FIRST: 2}, {PP: 1, 'global_batch_size': 6}),
    'first-stage': ('qwen3', 2, {PP: 2, FIRST: 4}, '0 middle layers remaining', {FIRST: 3}),
    'virtual-stages': ('qwen3', 2, {PP: 2, VPP: 3}, 'divisible by vp_size 3', {VPP: 2}),
    'batch': ('qwen3', 4, {'global_batch_size': 12}, 'global batch size (12)', {'global_batch_size': 8}),
    'experts': ('qwen3_moe', 3, {EP: 3, 'global_batch_size': 6}, 'num_moe_experts', {EP: 1}),
    'moe-without-sp': ('qwen3_moe', 2, {TP: 2}, 'sequence parallelism', {'sequence_parallel': True}),
    'recompute': ('qwen3', 1, {'recompute_method': 'uniform'}, 'selective', {'recompute_method': None}),
    'grouping': ('qwen3', 1, {'group_by_length': True}, 'not compatible', {'padding_free': False}),
    'no-length': (
        'qwen3',
        1,
        {'train_iters': None},
        'Give --num_train_epochs or --train_iters',
        {'num_train_epochs': 1},
    ),
    'min-lr': ('qwen3', 1, {'min_lr': 0.5}, 'max_lr >= self.min_lr', {'min_lr': None}),
    'overlap': ('qwen3', 2, {TP: 2, 'tp_comm_overlap': True}, 'sequence parallelism', {'sequence_parallel': True}),
}


@pytest.mark.parametrize('case', BROKEN)
def test_a_broken_command(sft, tiny, case):
    family, ranks, changes, expected_text, *remedies = BROKEN[case]
    (fault,) = report('plan', {**sft, **tiny(family), **changes}, ranks=ranks)['faults']
    assert expected_text in fault['message']
    for remedy in remedies:
        assert remedy in fault['remedies'], fault


@pytest.mark.parametrize(
    'mode, flags, reason',
    [
        ('plan', {'rlhf_type': 'grpo'}, 'GRPO jobs need'),
        ('rehearse', {'rlhf_type': 'gkd'}, 'GKD jobs need'),
        ('verify', {'use_ray': True}, 'Ray jobs need'),
    ],
)
def test_what_cannot_be_checked_is_no_fault(sft, mode, flags, reason):
    code, output = swift_guard(mode, *command({**sft, **flags}))
    assert code == 3, output
    assert output.startswith(f'NOT CHECKED {reason}')
    assert 'FAULT' not in output


def test_two_faults_are_both_shown_without_a_traceback(sft):
    code, output = swift_guard('plan', *command({**sft, 'group_by_length': True, TP: 3}, ranks=4))
    assert code == 1, output
    assert output.count('FAULT') == 2
    assert f'--{TP} 2' in output
    assert 'Traceback' not in output


@pytest.mark.parametrize(
    'words, message',
    [
        (['--model', 'a'], "The job's command is missing"),
        (['NPROC_PER_NODE=gpu', 'megatron', 'sft'], "NPROC_PER_NODE='gpu' is not a positive integer"),
        (['NNODES=9999', 'megatron', 'sft'], 'At most 4096 ranks'),
        (['megatron', 'sft', 'missing.yaml'], 'Cannot read missing.yaml'),
        (['megatron', 'sft', '--lr', '1', '\x1b[2J'], "'\\x1b[2J' does not belong to any flag"),
        (['--device', 'B2000', 'megatron', 'sft'], "--device 'B2000' is not known"),
    ],
)
def test_bad_input(words, message):
    code, output = swift_guard('plan', *words)
    assert code == 1, output
    assert message in unwrapped(output)


def test_likely_mistakes_get_warnings(sft):
    flags = {**sft, TP: 4, 'mcore_model': '/elsewhere/checkpoint-5', 'dataset': 'gone.jsonl', 'fp8_format': 'e4m3'}
    result = report('plan', flags, nodes=2, ranks=2, env={'MASTER_ADDR': 'localhost'})
    expected = ('MASTER_ADDR is localhost', 'spans nodes', 'cannot be resumed', '--finetune false', 'gone.jsonl', 'fp8')
    for text in expected:
        assert any(text in warning for warning in result['warnings']), (text, result['warnings'])
    assert result['ok']
    assert report('plan', {**sft, 'no_save_optim': False, 'no_save_rng': False})['warnings'] == []
