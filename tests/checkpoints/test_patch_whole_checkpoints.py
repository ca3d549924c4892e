import os
import shutil

import pytest

from swift_guard.run import completion
from tests.harness import faults
from tests.harness.training import RESUMABLE, resume_flags, train, without

OFF = without('whole-checkpoints')


def saved_steps(folder):
    return sorted(completion.step_of(path) for path in folder.glob('checkpoint-*'))


def test_an_unfinished_one_is_not_loaded(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'save_steps': 2}
    train(flags, tmp_path / 'killed', faults.in_save(4, faults.be_killed))
    resume = resume_flags(flags, tmp_path / 'killed/checkpoint-4')
    assert len(train(resume, tmp_path / 'stock', env=OFF).losses) == 1
    assert 'checkpoint-4: its save did not finish' in train(resume, tmp_path / 'patched').job.errors[0]

    whole = tmp_path / 'killed/checkpoint-2'
    os.truncate(next(whole.glob('iter_*/*.distcp')), 100)
    assert 'is missing or cut short' in train(resume_flags(flags, whole), tmp_path / 'cut').job.errors[0]
    shutil.rmtree(whole / 'iter_0000002')
    assert train({**sft, 'model': whole, 'train_iters': 1}, tmp_path / 'only-safetensors').losses


@pytest.mark.parametrize('env, kept', [(OFF, [3, 4]), (None, [2, 4])], ids=['stock', 'patched'])
def test_rotation_counts_only_whole_ones(sft, tmp_path, env, kept):
    flags = {**sft, **RESUMABLE, 'save_steps': 1, 'save_total_limit': 2, 'train_iters': 4}
    train(flags, tmp_path, faults.in_save(3, faults.be_killed), env=env)
    train({**resume_flags(flags, tmp_path / 'checkpoint-2'), 'save_steps': 4}, tmp_path, env=env).job.succeeded()
    assert saved_steps(tmp_path) == kept


@pytest.mark.parametrize('env, kept', [(OFF, [3, 4]), (None, [1, 4])], ids=['stock', 'patched'])
def test_the_best_one_survives_a_resume(resumable, tmp_path, env, kept):
    flags = {**resumable, 'save_steps': 1, 'save_total_limit': 2, 'train_iters': 4, 'split_dataset_ratio': 0.2}
    flags['greater_is_better'] = True  # the loss falls, so the first stays the best
    train(flags, tmp_path, faults.in_step(3, faults.explode), env=env)
    train(resume_flags(flags, tmp_path / 'checkpoint-2'), tmp_path, env=env).job.succeeded()
    assert saved_steps(tmp_path) == kept


def watch_markers():
    """What the marker says as each save returns."""
    from pathlib import Path

    from swift.megatron.trainers.base import BaseMegatronTrainer

    save, seen = BaseMegatronTrainer.save_checkpoint, []

    def save_and_look(trainer):
        save(trainer)
        seen.append(completion.flaw_as_a_whole(Path(trainer.state.last_model_checkpoint)))

    BaseMegatronTrainer.save_checkpoint = save_and_look
    return lambda: seen


def test_an_async_save_is_complete_only_when_it_has_ended(resumable, tmp_path):
    run = train({**resumable, 'async_save': True, 'save_steps': 3}, tmp_path / 'async', watch_markers, nodes=2)
    assert run.job.succeeded().results[0] == ['its save did not finish'] * 2
    assert [completion.flaw_as_a_whole(run.checkpoint(step)) for step in (3, 5)] == [None, None]
    assert train(resume_flags(resumable, run.checkpoint(3)), tmp_path / 'on', nodes=2).losses == run.losses[3:]


def rotate_after_each_save():
    """Upstream refuses a limit beside async saves, unless a plugin sets it later."""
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
    assert [completion.flaw_as_a_whole(run.checkpoint(step)) for step in (3, 5)] == [None, None]
