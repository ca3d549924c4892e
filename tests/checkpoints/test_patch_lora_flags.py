"""--lora_dropout and --use_rslora get a warning, or are applied on request."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.ranks import in_process
from tests.harness.releases import needs_fault
from tests.harness.training import train, without
from tests.portable.test_training import logits_of_base_adapter_and_merged

pytestmark = needs_fault('lora-flags')

APPLY = {'SWIFT_GUARD_LORA_FLAGS': 'apply'}
WARNING = 'LoRA layers ignore --lora_dropout'


@pytest.fixture
def lora(sft):
    return {**sft, 'tuner_type': 'lora', 'lr': 1e-2, 'train_iters': 2, 'lora_dropout': 0}


def test_an_rslora_adapter_is_the_model_that_was_trained(lora, tmp_path):
    def distance(name, env):
        run = train({**lora, 'use_rslora': True, 'merge_lora': True}, tmp_path / name, env=env)
        _, in_peft, as_trained = in_process(logits_of_base_adapter_and_merged, lora['model'], run.checkpoint(2))
        return abs(in_peft - as_trained).max()

    assert distance('unpatched', APPLY | without('lora-flags')) > 0.1
    assert distance('patched', APPLY) < 1e-4
    assert "PEFT's scale is sqrt(8) times" in flagged(tmp_path / 'unpatched')['lora-flags']
    assert 'lora-flags' not in flagged(tmp_path / 'patched')


def test_dropout_is_applied_on_request_and_otherwise_warned_of(lora, tmp_path):
    plain = train(lora, tmp_path / 'plain')
    warned = train({**lora, 'lora_dropout': 0.5}, tmp_path / 'warned')
    assert warned.losses == plain.losses
    assert WARNING not in plain.job.output
    assert WARNING in warned.job.output
    assert train({**lora, 'lora_dropout': 0.5}, tmp_path / 'applied', env=APPLY).losses[1] != plain.losses[1]
    assert '--lora_dropout 0.5' in flagged(warned)['lora-flags']
    assert 'lora-flags' not in flagged(plain)
    assert 'lora-flags' not in flagged(tmp_path / 'applied')


@pytest.mark.parametrize('dropout, warned', [(None, False), long(0.05, True)], ids=['left-out', 'named'])
def test_the_default_dropout_is_warned_of_only_if_the_command_names_it(lora, tmp_path, dropout, warned):
    run = train({**lora, 'lora_dropout': dropout, 'train_iters': 1, 'save_safetensors': False}, tmp_path)
    assert (WARNING in run.job.succeeded().output) == warned
