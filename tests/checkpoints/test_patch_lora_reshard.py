"""An mcore adapter can be loaded with another tensor-parallel size."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.saved_forms import evaluations, validated
from tests.harness.training import RESHARDABLE, RESUMABLE, resume_flags, train, without

TP2 = {'tensor_model_parallel_size': 2, 'sequence_parallel': True}


@pytest.mark.parametrize(
    'family, saved, loaded',
    [('qwen3', TP2, {}), long('qwen3', {}, TP2), long('qwen3_5_moe', TP2, {})],
    ids=['tp2-to-tp1', 'tp1-to-tp2', 'shared-experts'],
)
def test_an_adapter_keeps_its_loss_under_another_tp_size(sft, tiny, tmp_path, family, saved, loaded):
    flags = validated({**sft, **tiny(family), 'tuner_type': 'lora', 'save_safetensors': False}, tmp_path)
    first = train({**flags, **saved}, tmp_path / 'first', ranks=2 if saved else 1)
    again = {**flags, **loaded, 'mcore_adapter': first.checkpoint(2), 'lr': 0, 'train_iters': 1}
    ranks = 2 if loaded else 1
    expected = pytest.approx(evaluations(first), rel=1e-5)
    assert evaluations(train(again, tmp_path / 'unpatched', ranks=ranks, env=without('lora-reshard'))) != expected
    assert evaluations(train(again, tmp_path / 'patched', ranks=ranks)) == expected
    assert 'lora-reshard' in flagged(tmp_path / 'unpatched')
    assert 'lora-reshard' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_optimizer_state_from_another_tp_size_is_refused(resumable, tmp_path):
    flags = {**resumable, **RESUMABLE, **RESHARDABLE, 'tuner_type': 'lora'}
    resume = {**resume_flags(flags, train(flags, tmp_path / 'first').checkpoint(2)), **TP2}
    assert 'only with --tensor_model_parallel_size 1' in train(resume, tmp_path / 'out', ranks=2).job.errors[0]
    assert len(train({**resume, 'no_load_optim': True}, tmp_path / 'out', ranks=2).losses) == 3
