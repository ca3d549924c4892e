"""`plan` estimates what balancing gains, and `rehearse` and `verify` compare a balanced step with an unbalanced one."""

import pytest

from tests.harness import datasets
from tests.harness.checking import command, details, report, report_of, verify
from tests.harness.training import BALANCED, FAST


def test_the_estimate_follows_the_lengths(sft, tmp_path):
    flags = {**sft, 'micro_batch_size': 1, 'global_batch_size': 16}
    uneven = datasets.write_jsonl(tmp_path / 'uneven.jsonl', datasets.with_ragged_answers(datasets.chat_rows(80)))
    even = datasets.write_jsonl(tmp_path / 'even.jsonl', datasets.chat_rows(1) * 80)
    assert report('plan', {**flags, 'dataset': uneven}, ranks=2)['balance']['speedup'] >= 1.05
    assert report('plan', {**flags, 'dataset': even}, ranks=2)['balance'] == {'on': False, 'speedup': 1}


def forget_to_weigh_the_pairs():
    from swift_guard.speed.balance.run import BalancedRun

    BalancedRun.count_ratio = property(lambda self: 0.0, lambda self, value: None)
    BalancedRun.take_mean_count_ratio = lambda self: 1


@pytest.mark.long
def test_a_rehearsal_finds_wrong_loss_weights(dpo):
    words = ['rehearse', *command({**dpo, 'micro_batch_size': 1, 'global_batch_size': 16, 'rpo_alpha': 1}, ranks=2)]
    assert 'The compared step was balanced' in details(report_of(words, env=BALANCED), 'ok')['balance']

    broken = report_of(words, forget_to_weigh_the_pairs, env=BALANCED)
    assert 'layout' in details(broken)
    assert 'balance' in details(broken, 'warning')


@pytest.mark.long
def test_a_rehearsal_does_not_warn_of_balancing_that_fast_leaves_off(dpo):
    words = ['rehearse', *command({**dpo, 'loss_type': 'aot'}, ranks=1)]
    result = report_of(words, env=FAST)
    assert result['ok'], result
    assert details(result, 'ok')['balance'].startswith('SWIFT_GUARD_FAST=1 leaves balancing off: --loss_type aot')


@pytest.mark.long
def test_verify_balances_too(sft):
    result = verify({**sft, 'micro_batch_size': 1, 'global_batch_size': 16}, env=BALANCED)
    assert result['ok'], result
    assert 'balance' in details(result, 'ok'), result


@pytest.mark.long
def test_a_job_that_cannot_be_balanced_gets_a_warning(sft):
    result = report('plan', {**sft, 'packing': True}, env=BALANCED)
    assert result['balance'] is None
    assert 'all micro-batches already have about the same length' in str(result['warnings'])
