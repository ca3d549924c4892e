"""An unfinished checkpoint is not loaded, and does not count for rotation."""

import os
import shutil

import pytest

from swift_guard.run import completion
from tests.harness import faults
from tests.harness.auditing import flagged
from tests.harness.training import RESUMABLE, resume_flags, train, without

OFF = without('whole-checkpoints')


def saved_steps(folder):
    return sorted(completion.step_of(path) for path in folder.glob('checkpoint-*'))


def test_an_unfinished_checkpoint_is_not_loaded(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'save_steps': 2}
    train(flags, tmp_path / 'killed', faults.in_save(4, faults.be_killed))
    resume = resume_flags(flags, tmp_path / 'killed/checkpoint-4')
    assert len(train(resume, tmp_path / 'unpatched', env=OFF).losses) == 1
    assert 'checkpoint-4, which is unfinished' in flagged(tmp_path / 'unpatched')['whole-checkpoints']
    assert 'whole-checkpoints' not in flagged(tmp_path / 'killed')
    assert 'checkpoint-4: its save did not finish' in train(resume, tmp_path / 'patched').job.errors[0]

    complete = tmp_path / 'killed/checkpoint-2'
    os.truncate(next(complete.glob('iter_*/*.distcp')), 100)
    assert 'is missing or truncated' in train(resume_flags(flags, complete), tmp_path / 'cut').job.errors[0]
    shutil.rmtree(complete / 'iter_0000002')
    assert train({**sft, 'model': complete, 'train_iters': 1}, tmp_path / 'only-safetensors').losses


@pytest.mark.parametrize('env, remaining_steps', [(OFF, [3, 4]), (None, [2, 4])], ids=['unpatched', 'patched'])
def test_rotation_counts_only_complete_checkpoints(sft, tmp_path, env, remaining_steps):
    flags = {**sft, **RESUMABLE, 'save_steps': 1, 'save_total_limit': 2, 'train_iters': 4}
    train(flags, tmp_path, faults.in_save(3, faults.be_killed), env=env)
    train({**resume_flags(flags, tmp_path / 'checkpoint-2'), 'save_steps': 4}, tmp_path, env=env).job.succeeded()
    assert saved_steps(tmp_path) == remaining_steps
    assert ('checkpoint-3 is unfinished' in flagged(tmp_path).get('whole-checkpoints', '')) == (env == OFF)


@pytest.mark.parametrize('env, remaining_steps', [(OFF, [3, 4]), (None, [1, 4])], ids=['unpatched', 'patched'])
def test_the_best_checkpoint_survives_a_resume(resumable, tmp_path, env, remaining_steps):
    flags = {**resumable, 'save_steps': 1, 'save_total_limit': 2, 'train_iters': 4, 'split_dataset_ratio': 0.2}
    flags['greater_is_better'] = True  # the loss falls, so the first stays the best
    train(flags, tmp_path, faults.in_step(3, faults.explode), env=env)
    train(resume_flags(flags, tmp_path / 'checkpoint-2'), tmp_path, env=env).job.succeeded()
    assert saved_steps(tmp_path) == remaining_steps
    assert ('That checkpoint is gone' in flagged(tmp_path).get('whole-checkpoints', '')) == (env == OFF)


def watch_markers():
    """Record why each checkpoint is incomplete, or None, at the moment when its save returns."""
    from pathlib import Path

    from swift.megatron.trainers.base import BaseMegatronTrainer

    save = BaseMegatronTrainer.save_checkpoint
    seen = []

    def save_and_record(trainer):
        save(trainer)
        seen.append(completion.why_not_resumable(Path(trainer.state.last_model_checkpoint)))

    BaseMegatronTrainer.save_checkpoint = save_and_record
    return lambda: seen


def test_an_async_save_is_complete_only_when_it_has_ended(resumable, tmp_path):
    run = train({**resumable, 'async_save': True, 'save_steps': 3}, tmp_path / 'async', watch_markers, nodes=2)
    assert run.job.succeeded().results[0] == ['its save did not finish'] * 2
    assert [completion.why_not_resumable(run.checkpoint(step)) for step in (3, 5)] == [None, None]
    assert train(resume_flags(resumable, run.checkpoint(3)), tmp_path / 'on', nodes=2).losses == run.losses[3:]


def rotate_after_each_save():
    """Rotate right after each save, while Megatron is still writing it."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    save = BaseMegatronTrainer.save_checkpoint

    def save_and_rotate(trainer):
        save(trainer)
        trainer.args.save_total_limit = 2
        trainer._rotate_checkpoints(trainer.args.output_dir)

    BaseMegatronTrainer.save_checkpoint = save_and_rotate
    return watch_markers()


def test_rotation_leaves_a_save_in_progress(resumable, tmp_path):
    run = train({**resumable, 'async_save': True, 'save_steps': 3}, tmp_path, rotate_after_each_save)
    assert run.job.succeeded().results[0][0] == 'its save did not finish'
    assert [completion.why_not_resumable(run.checkpoint(step)) for step in (3, 5)] == [None, None]
