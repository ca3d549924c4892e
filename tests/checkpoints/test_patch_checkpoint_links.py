"""The links of --create_checkpoint_symlink are replaced when a job runs again."""

from tests.harness.training import train, without

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}


def test_a_finished_job_is_run_again(resumable, tmp_path):
    flags = {**resumable, 'train_iters': 1, 'create_checkpoint_symlink': True, 'split_dataset_ratio': 0.2}
    train(flags, tmp_path, env=AUTO).job.succeeded()
    assert 'TypeError: symlink' in train(flags, tmp_path, env=AUTO | without('checkpoint-links')).job.errors[0]
    train(flags, tmp_path, env=AUTO).job.succeeded()
    assert [(tmp_path / name).resolve() for name in ('last', 'best')] == [tmp_path / 'checkpoint-1'] * 2
