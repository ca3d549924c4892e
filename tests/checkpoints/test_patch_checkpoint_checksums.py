"""A save records checksums without reading its files back, and a resume detects a damaged checkpoint."""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

import pytest
import xxhash

from swift_guard.checkpoints import checksum_reading, checksum_sharing, checksums, checksums_as_written
from swift_guard.cluster import identity, waiting
from swift_guard.run import completion
from tests.harness import faults, long
from tests.harness.ranks import in_process
from tests.harness.training import logged_steps, resume_flags, train, without

AUTO = {'SWIFT_GUARD_RESUME': 'auto'}
OFF = without('checkpoint-checksums')


@pytest.fixture(scope='module')
def uninterrupted(resumable, tmp_path_factory):
    return train(resumable, tmp_path_factory.mktemp('uninterrupted') / 'out', nodes=2, env=AUTO)


@pytest.fixture
def stopped(uninterrupted, tmp_path):
    """Return the output folder of a run that has stopped, with checkpoints of steps 2 and 4."""
    out = shutil.copytree(uninterrupted.checkpoint(5).parent, tmp_path / 'out', symlinks=True)
    shutil.rmtree(out / 'checkpoint-5')
    return out


def zero_a_shard(checkpoint):
    shard = max(checkpoint.glob('iter_*/*.distcp'))
    shard.write_bytes(bytes(shard.stat().st_size))


def flip_a_bit(checkpoint):
    shard = max(checkpoint.glob('iter_*/*.distcp'), key=lambda path: path.stat().st_size)
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 0x40
    shard.write_bytes(content)


@pytest.mark.parametrize('damage', [flip_a_bit, long(zero_a_shard)])
def test_a_resume_falls_back_from_a_damaged_checkpoint(resumable, uninterrupted, stopped, damage):
    damage(stopped / 'checkpoint-4')
    unpatched = train(resumable, stopped, faults.in_step(5, faults.explode), nodes=2, env=AUTO | OFF)
    assert f'Resuming from {stopped}/checkpoint-4.' in unpatched.job.output
    output = train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert 'has changed since it was saved' in output
    assert f'Resuming from {stopped}/checkpoint-2.' in output
    assert [step['loss'] for step in logged_steps(stopped)[-3:]] == uninterrupted.losses[2:]


def test_the_job_stops_if_every_checkpoint_is_damaged(resumable, stopped, tmp_path):
    for step in (2, 4):
        zero_a_shard(stopped / f'checkpoint-{step}')
    assert 'no intact checkpoint before it' in train(resumable, stopped, env=AUTO).job.errors[0]
    manual_resume = resume_flags(resumable, stopped / 'checkpoint-2')
    assert 'Cannot resume from --mcore_model' in train(manual_resume, tmp_path / 'other').job.errors[0]


def test_a_checkpoint_from_before_checksums_resumes(resumable, uninterrupted, stopped):
    path = stopped / 'checkpoint-4' / completion.FILE_NAME
    marker = json.loads(path.read_text())
    assert marker.pop(checksums.KEY).keys() == marker['sizes'].keys()
    del marker[completion.OWN_CHECKSUM]
    del marker['record']
    path.write_text(json.dumps({**marker, 'job': {name: marker['job'][name] for name in ('origin', 'files')}}))
    assert 'checkpoint-4.' in train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert logged_steps(stopped)[-1]['loss'] == uninterrupted.losses[-1]


@pytest.mark.long
def test_a_resume_falls_back_from_a_flipped_bit_in_the_marker(resumable, uninterrupted, stopped):
    path = stopped / 'checkpoint-4' / completion.FILE_NAME
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 3'))
    output = train(resumable, stopped, nodes=2, env=AUTO).job.succeeded().output
    assert completion.DAMAGED_MARKER in output
    assert f'Resuming from {stopped}/checkpoint-2.' in output
    assert [step['loss'] for step in logged_steps(stopped)[-3:]] == uninterrupted.losses[2:]


# Where the checksums come from


def watch_reading(seconds_per_shard_on_rank_zero=0):
    """Set up a rank to return the names of the large weight files that it has read to their end for a checksum."""
    read = checksum_reading.read
    names = []

    def watched(path, give_up):
        is_large = path.suffix in ('.distcp', '.safetensors')
        if is_large and identity.is_rank_zero():
            waiting.wait_until(give_up, seconds_per_shard_on_rank_zero)
        value = read(path, give_up)
        if is_large and value:
            names.append(path.name)
        return value

    checksum_reading.read = watched
    return lambda: names


def hash_nothing_as_written():
    """Set up a rank as if another writer than Megatron's were used, and let it share even tiny files."""
    checksums_as_written.remember_from_results = lambda *_: None
    checksum_sharing.MIN_SHARED_BYTES = 0


def assert_checksums_are_those_of_the_files(checkpoint):
    marker = completion.marker(checkpoint)
    assert marker['sizes']
    expected = {name: xxhash.xxh3_128_hexdigest((checkpoint / name).read_bytes()) for name in marker['sizes']}
    assert marker[checksums.KEY] == expected


def save_shards(folder, patched, peft_format=False, max_shard_size=10**9, changes_values=False):
    """Save unusual tensors with upstream's saver, record their checksums, and return the files that were read."""
    import swift.megatron  # noqa: F401
    import torch
    from mcore_bridge.utils import safetensors

    if not patched:
        os.environ.update(OFF)
    if changes_values:
        save_file = safetensors.save_file
        safetensors.save_file = lambda shard, path: save_file(
            {name: torch.ones_like(shard[name]) for name in shard}, path
        )
    files_read = watch_reading()
    torch.manual_seed(0)
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool]
    tensors = {f'layers.{11 - index}.weight': (torch.rand(5, 30) * 9).to(dtype) for index, dtype in enumerate(dtypes)}
    tensors['empty'] = torch.zeros(0, 3)
    tensors['scalar'] = torch.tensor(1.5)
    tensors['transposed "权重"'] = torch.rand(3, 7).t()
    tensors['column'] = torch.rand(1, 7).t()

    completion.begin(folder)
    saver = safetensors.StreamingSafetensorSaver(str(folder), peft_format=peft_format)
    saver.max_shard_size = max_shard_size
    for name, tensor in tensors.items():
        saver.add_tensor(name, tensor)
    saver.finalize()
    completion.finish(folder)
    checksums.start(folder)
    checksums.wait(60)
    return sorted(files_read())


@pytest.mark.parametrize(
    ('options', 'num_files'), [({'max_shard_size': 1300}, 4), long({}, 1), long({'peft_format': True}, 1)]
)
def test_safetensors_get_their_checksums_without_being_read(tmp_path, options, num_files):
    assert in_process(partial(save_shards, tmp_path / 'on', patched=True, **options)) == []
    assert_checksums_are_those_of_the_files(tmp_path / 'on')

    assert len(in_process(partial(save_shards, tmp_path / 'off', patched=False, **options))) == num_files
    assert completion.marker(tmp_path / 'on') == completion.marker(tmp_path / 'off')  # So the files are identical.


@pytest.mark.long
def test_a_file_from_a_plugins_writer_is_read(tmp_path):
    assert in_process(partial(save_shards, tmp_path, patched=True, changes_values=True)) == ['model.safetensors']
    assert_checksums_are_those_of_the_files(tmp_path)


def test_megatrons_files_have_the_right_checksums(uninterrupted):
    assert_checksums_are_those_of_the_files(uninterrupted.checkpoint(5))


@pytest.mark.long
@pytest.mark.parametrize('flags', [{}, {'async_save': True}, {'tuner_type': 'lora'}], ids=['full', 'async', 'lora'])
def test_a_job_on_two_nodes_reads_no_weights_back(resumable, tmp_path, flags):
    run = train({**resumable, 'save_safetensors': True, **flags}, tmp_path, watch_reading, nodes=2)
    for step in (2, 4, 5):
        assert_checksums_are_those_of_the_files(run.checkpoint(step))
    assert any(run.checkpoint(5).glob('*.safetensors'))
    assert run.job.results == [[], []]


@pytest.mark.long
def test_hashing_does_not_change_megatrons_files(sft, tmp_path):
    flags = {**sft, 'save_safetensors': False}  # The optimizer is not saved, because its padding is not initialised.
    patched = train(flags, tmp_path / 'on').checkpoint(5)
    unpatched = train(flags, tmp_path / 'off', env=OFF).checkpoint(5)
    shards = sorted(unpatched.glob('iter_*/*.distcp'))
    assert shards
    for shard in shards:
        assert shard.read_bytes() == (patched / shard.relative_to(unpatched)).read_bytes()
    assert b'swift_guard' not in next(patched.glob('iter_*/.metadata')).read_bytes()


def rewrite_safetensors_on_save():
    """Set up a job with a slow callback that changes one byte of the saved model, in place."""
    from swift.megatron.callbacks.base import MegatronCallback

    def on_save(callback, output_dir):
        time.sleep(0.1)
        with Path(output_dir, 'model.safetensors').open('r+b') as file:
            file.seek(-1, os.SEEK_END)
            file.write(b'x')

    MegatronCallback.on_save = on_save


@pytest.mark.long
def test_a_file_that_a_callback_rewrites_is_read(sft, tmp_path):
    run = train(sft, tmp_path, rewrite_safetensors_on_save, watch_reading)
    assert_checksums_are_those_of_the_files(run.checkpoint(5))
    assert run.job.results == [['model.safetensors']]


# Sharing the reading among the nodes


@pytest.mark.long
@pytest.mark.parametrize('async_save', [False, True])
def test_each_node_reads_the_files_that_it_wrote(resumable, tmp_path, async_save):
    flags = {**resumable, 'save_steps': 5, 'async_save': async_save}
    # Rank 0 is slow, because it would otherwise read all of these tiny files before node 1 has begun.
    run = train(flags, tmp_path, slow_on_files_of_node_one, hash_nothing_as_written, watch_reading, nodes=2)
    assert_checksums_are_those_of_the_files(run.checkpoint(5))
    for rank in (0, 1):
        written = sorted(path.name for path in run.checkpoint(5).glob(f'iter_*/__{rank}_*.distcp'))
        assert written
        assert sorted(run.job.results[rank]) == written


def slow_on_files_of_node_one():
    read = checksum_reading.read

    def slow_read(path, give_up):
        if identity.is_rank_zero() and path.name.startswith('__1_'):
            waiting.wait_until(give_up, 30)
        return read(path, give_up)

    checksum_reading.read = slow_read


def hang_node_ones_disk():
    if not identity.is_rank_zero():
        checksum_reading.read = lambda *_: time.sleep(600)


@pytest.mark.long
@pytest.mark.parametrize('node_one', ['hangs', 'lacks the patch'])
def test_rank_zero_reads_what_another_node_does_not(resumable, tmp_path, node_one):
    setups = [hang_node_ones_disk, hash_nothing_as_written, partial(watch_reading, 0.5)]
    node_env = {}
    if node_one == 'lacks the patch':  # same-stack would refuse such a job.
        node_env = {0: without('same-stack'), 1: without('same-stack', 'checkpoint-checksums')}
    run = train({**resumable, 'save_steps': 5}, tmp_path, *setups, nodes=2, node_env=node_env)
    assert_checksums_are_those_of_the_files(run.checkpoint(5))
    assert sorted(run.job.results[0]) == sorted(path.name for path in run.checkpoint(5).glob('iter_*/*.distcp'))


def flush_slowly():
    checksums.flush_to_disk = lambda _: time.sleep(14)


def report_no_progress():
    waiting.progress_listeners.clear()


@pytest.mark.long
def test_the_watchdog_does_not_take_the_last_wait_for_a_hang(sft, tmp_path):
    env = {'SWIFT_GUARD_HANG_TIMEOUT': 8}
    run = train(sft, tmp_path / 'reported', flush_slowly, env=env)
    assert_checksums_are_those_of_the_files(run.checkpoint(5))
    assert 'Waiting for the checksums of checkpoint-5 (left to read or flush: ' in run.job.output
    assert 'The limit is 30 min 0 s in total.' in run.job.output
    assert not (run.output_dir / 'swift_guard_failures').exists()

    unreported = train(sft, tmp_path / 'unreported', flush_slowly, report_no_progress, env=env)
    assert (unreported.output_dir / 'swift_guard_failures').exists()
