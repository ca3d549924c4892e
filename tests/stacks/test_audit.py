"""`swift-guard audit` reads the folders that each supported release writes without swift-guard."""

import pytest

from swift_guard.patching.versions import MS_SWIFT, Versions, installed_version
from tests.harness.auditing import audit_of, flagged
from tests.harness.training import BF16, RESUMABLE, as_unpatched, resume_flags, train

pytestmark = pytest.mark.stack


def train_unpatched(flags, folder, ranks=1):
    run = train(flags, folder, ranks=ranks, env=as_unpatched())
    run.job.succeeded()
    (folder / 'swift_guard.json').unlink()
    return run


def test_a_plain_run_is_sound_and_its_extension_is_not(sft, tmp_path):
    flags = {**sft, **BF16, **RESUMABLE, 'train_iters': 2, 'lr_decay_style': 'cosine', 'save_safetensors': False}
    first = train_unpatched(flags, tmp_path / 'first')
    report = audit_of(first)
    assert report['ms_swift'] == installed_version(MS_SWIFT.distribution)
    assert report['unchecked'] == []
    assert not report['serious']

    extended = train_unpatched({**resume_flags(flags, first.checkpoint(2)), 'train_iters': 5}, tmp_path / 'extended')
    assert ('resume-schedule' in flagged(extended)) == (extended.metric('learning_rate')[0] == 0)


def test_a_wrong_layout_is_found(sft, tiny, tmp_path):
    flags = {**sft, **tiny('qwen3_moe'), 'train_iters': 1, 'tensor_model_parallel_size': 2, 'sequence_parallel': True}
    run = train_unpatched(flags, tmp_path, ranks=2)
    assert ('expert-gradients' in flagged(run)) == Versions('megatron-core', below='0.19').match()


def test_a_wrong_reference_is_found(sft, dpo, tmp_path):
    tuned = train_unpatched({**sft, 'lr': 1e-2, 'save_safetensors': False}, tmp_path / 'sft')
    run = train_unpatched({**dpo, 'train_iters': 1, 'mcore_model': tuned.checkpoint(5)}, tmp_path / 'dpo')
    assert abs(run.losses[0] - 0.6931) > 0.02
    assert 'reference-model' in flagged(run)
