"""A resume restores the step, the learning rate and the position in the data."""

import pytest

from tests.harness import datasets, long
from tests.harness.auditing import flagged
from tests.harness.training import resume_flags, train, without

OFF = without('resume-position')


@pytest.mark.parametrize(
    'changes, ranks',
    [
        ({}, 1),
        long({'packing': True, 'micro_batch_size': 1}, 2),
        long({'global_batch_size': 28, 'dataset_shuffle': True}, 1),
    ],
    ids=str,
)
def test_a_stream_continues_at_its_position(resumable, tmp_path, changes, ranks):
    flags = {**resumable, **changes, 'streaming': True, 'train_iters': 3}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=ranks)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=ranks, env=OFF)
    assert unpatched.losses != pytest.approx(uninterrupted.losses[2:], rel=1e-4)
    assert train(resume, tmp_path / 'patched', ranks=ranks).losses == uninterrupted.losses[2:]
    assert '--streaming true' in flagged(unpatched)['resume-position']
    assert 'resume-position' not in flagged(tmp_path / 'patched')


@pytest.mark.long
@pytest.mark.parametrize('lora', [False, True], ids=['full', 'lora-on-mcore'])
def test_safetensors_keep_the_step_the_data_position_and_the_learning_rate(sft, resumable, tmp_path, lora):
    flags = {**sft, 'lr_decay_style': 'linear', 'train_iters': 4, 'save_steps': 2}
    if lora:
        flags.update(tuner_type='lora', mcore_model=train(resumable, tmp_path / 'base').checkpoint(2))
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = {**flags, 'adapters' if lora else 'model': uninterrupted.checkpoint(2), 'finetune': False}
    unpatched = train(resume, tmp_path / 'unpatched', env=OFF)
    assert unpatched.metric('learning_rate')[0] == uninterrupted.metric('learning_rate')[0]
    patched = train(resume, tmp_path / 'patched')
    assert patched.metric('learning_rate') == uninterrupted.metric('learning_rate')[2:]
    assert patched.losses[0] == pytest.approx(uninterrupted.losses[2], rel=1e-5)
    expected = 'Its log begins at step 1.' if lora else 'At step 3, the log has a learning rate of 0.00075'
    assert expected in flagged(unpatched)['resume-position']
    assert 'resume-position' not in flagged(patched)


@pytest.mark.long
def test_a_sample_that_an_epoch_left_over_is_not_skipped(resumable, tmp_path):
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', datasets.chat_rows(9))
    flags = {**resumable, 'dataset': dataset, 'micro_batch_size': 1}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    assert train(resume, tmp_path / 'unpatched', ranks=2, env=OFF).losses[0] != pytest.approx(
        uninterrupted.losses[2], rel=1e-4
    )
    assert train(resume, tmp_path / 'patched', ranks=2).losses == uninterrupted.losses[2:]
    assert 'leaves 1 of 9 samples over' in flagged(tmp_path / 'unpatched')['resume-position']
    assert 'resume-position' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_safetensors_without_a_count_of_samples(sft, tmp_path):
    flags = {**sft, 'train_iters': 3, 'save_steps': 2}
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    (uninterrupted.checkpoint(2) / 'iter_0000002/common.pt').unlink()  # as in a checkpoint of megatron-core 0.19
    resume = {**flags, 'model': uninterrupted.checkpoint(2), 'finetune': False}
    expected = pytest.approx(uninterrupted.losses[2:], rel=1e-5)
    unpatched = train(resume, tmp_path / 'unpatched', env=OFF)
    assert unpatched.losses != expected
    assert 'common.pt' in flagged(unpatched)['resume-position']
    patched = train(resume, tmp_path / 'patched')
    assert patched.losses == expected
    assert 'resume-position' not in flagged(patched)


def test_a_stream_that_continues_on_its_next_shard_starts_at_its_beginning(resumable, tmp_path):
    flags = {**resumable, 'streaming': True, 'train_iters': 4}
    checkpoint = train(flags, tmp_path / 'first').checkpoint(2)
    next_shard = datasets.write_jsonl(tmp_path / 'shard-2.jsonl', datasets.chat_rows(60)[40:])
    resume = {**resume_flags(flags, checkpoint), 'dataset': next_shard}
    assert train(resume, tmp_path / 'patched').losses == train(resume, tmp_path / 'unpatched', env=OFF).losses
    assert 'resume-position' not in flagged(tmp_path / 'unpatched')
