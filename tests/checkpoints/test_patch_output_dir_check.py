"""An output folder that is not writable or is too small is reported before training."""

from functools import partial

from tests.harness.mounts import mount_privately, needs_mounts
from tests.harness.training import RESUMABLE, train, without

OFF = without('output-dir-check')


def test_a_folder_that_cannot_be_written(sft, tmp_path):
    (tmp_path / 'file').touch()
    assert 'NotADirectoryError' in train(sft, tmp_path / 'file/out', env=OFF).job.errors[0]
    assert 'Cannot write to --output_dir' in train(sft, tmp_path / 'file/out').job.errors[0]


@needs_mounts
def test_a_disk_that_is_too_small(sft, tmp_path):
    flags = {**sft, **RESUMABLE, 'train_iters': 2}

    def on_disk(size, env=None, **changes):
        mount = partial(mount_privately, tmp_path / 'disk', '-t', 'tmpfs', '-o', f'size={size}', 'tmpfs')
        return train({**flags, **changes}, tmp_path / 'disk/out', mount, env=env).job

    unpatched = on_disk('600k', OFF)
    assert unpatched.exit_codes == [1]
    assert "'iteration': '2/2'" in unpatched.output
    patched = on_disk('600k')
    assert 'free, and a checkpoint takes about 1.4 MiB' in patched.errors[0]
    assert "'iteration'" not in patched.output
    assert 'This run needs room for 2' in on_disk('2500k', save_steps=1).output
    assert 'needs room' not in on_disk('2500k').succeeded().output


def small_disk_with_an_unfinished_checkpoint(folder):
    from swift_guard.run import completion

    mount_privately(folder, '-t', 'tmpfs', '-o', 'size=2500k', 'tmpfs')
    completion.begin(folder / 'out/checkpoint-1')
    (folder / 'out/checkpoint-1/shard').write_bytes(bytes(2_000_000))


@needs_mounts
def test_an_unfinished_checkpoint_does_not_count_as_used_space(sft, tmp_path):
    setup = partial(small_disk_with_an_unfinished_checkpoint, tmp_path / 'disk')
    job = train({**sft, **RESUMABLE, 'train_iters': 2}, tmp_path / 'disk/out', setup).job.succeeded()
    assert 'checkpoint-1: its save did not finish' in job.output


def stop_before_the_save():
    from swift.megatron.trainers.base import BaseMegatronTrainer

    BaseMegatronTrainer.save_checkpoint = lambda self: None


@needs_mounts
def test_nodes_with_their_own_disks_are_not_refused(sft, tmp_path):
    mount = partial(mount_privately, tmp_path / 'disk', '-t', 'tmpfs', '-o', 'size=1200k', 'tmpfs')
    flags = {**sft, **RESUMABLE, 'train_iters': 1}
    job = train(flags, tmp_path / 'disk/out', mount, stop_before_the_save, nodes=2).job.succeeded()
    assert 'WARNING:swift-guard' not in job.output
