"""`plan` estimates what balancing gains, and `rehearse` and `verify` compare a balanced step with stock's."""

import pytest

from tests.harness import datasets
from tests.harness.checking import command, details, report, report_of, swift_guard, verify
from tests.harness.training import BALANCED


def test_the_estimate_follows_the_lengths(sft, tmp_path):
    flags = {**sft, 'micro_batch_size': 1, 'global_batch_size': 16}
    ragged = datasets.write_jsonl(tmp_path / 'ragged.jsonl', datasets.with_ragged_answers(datasets.chat_rows(80)))
    even = datasets.write_jsonl(tmp_path / 'even.jsonl', datasets.chat_rows(1) * 80)
    assert 'SWIFT_GUARD_BALANCE=1 would make' in swift_guard('plan', *command({**flags, 'dataset': ragged}, ranks=2))[1]
    assert report('plan', {**flags, 'dataset': even}, ranks=2)['balance'] == {'on': False, 'speedup': 1}


def forget_to_weigh_the_pairs():
    from swift_guard.speed.balance.run import BalancedRun

    BalancedRun.stretch = property(lambda self: 0.0, lambda self, value: None)
    BalancedRun.stretch_since_asked = lambda self: 1


@pytest.mark.long
def test_a_rehearsal_finds_wrong_weights(dpo):
    words = ['rehearse', *command({**dpo, 'micro_batch_size': 1, 'global_batch_size': 16, 'rpo_alpha': 1}, ranks=2)]
    assert 'that step was balanced' in details(report_of(words, env=BALANCED), 'ok')['balance']
    broken = report_of(words, forget_to_weigh_the_pairs, env=BALANCED)
    assert ('layout' in details(broken), 'balance' in details(broken, 'warning')) == (True, True)


@pytest.mark.long
def test_verify_balances_too(sft):
    found = verify({**sft, 'micro_batch_size': 1, 'global_batch_size': 16}, env=BALANCED)
    assert (found['ok'], 'balance' in details(found, 'ok')) == (True, True), found


@pytest.mark.long
def test_a_job_that_cannot_be_balanced_is_told(sft):
    found = report('plan', {**sft, 'packing': True}, env=BALANCED)
    assert (found['balance'], 'packs are even already' in str(found['warnings'])) == (None, True)
