"""dataset-cache: the cache survives killed jobs, works without `flock`, and names a disk that cannot be written."""

import errno
import fcntl
import os
import signal
import time
from functools import partial

import pytest

from swift_guard.datasets.writer import FOLDER, CacheWriter
from tests.harness import datasets
from tests.harness.mounts import mount_privately, needs_mounts
from tests.harness.preparing import OWN_READING, prepare, sign_in, signed_in, start_preparing
from tests.harness.training import without
from tests.harness.waiting import wait_until

OFF = without('dataset-cache', *OWN_READING)
ON = without(*OWN_READING)


def die_while_writing(stage):
    """Make the rank and its workers die just before an Arrow file of this stage is finished."""
    from datasets.arrow_writer import ArrowWriter

    finalize = ArrowWriter.finalize

    def finalize_or_die(self, *args, **kwargs):
        if ('.incomplete' in str(self._path)) == (stage == 'builder'):
            os.killpg(0, signal.SIGKILL)
        return finalize(self, *args, **kwargs)

    ArrowWriter.finalize = finalize_or_die
    if stage == 'reader':
        os.fsync = lambda _: os.killpg(0, signal.SIGKILL)


def leftovers(folder):
    """Return the temporary files, unfinished builds, journals and claims in the cache."""
    names = [str(path.relative_to(folder)) for path in (folder / 'modelscope').rglob('*') if path.is_file()]
    return [name for name in names if '/tmp' in name or '.incomplete/' in name or FOLDER in name]


@pytest.mark.parametrize(
    'stage, env', [('builder', ON), ('map', ON), ('reader', None)], ids=['builder', 'map', 'reader']
)
def test_the_run_after_a_kill_recovers_and_deletes_the_leftovers(chat, tmp_path, stage, env):
    flags = {**chat, 'load_from_cache_file': True}
    expected = prepare(flags, tmp_path / 'unharmed').succeeded().results
    assert prepare(flags, tmp_path, partial(die_while_writing, stage), env=env).exit_codes == [-9]
    assert leftovers(tmp_path)
    assert prepare(flags, tmp_path, env=env).succeeded().results == expected
    assert leftovers(tmp_path) == []


def test_unpatched_ms_swift_keeps_the_leftovers(chat, tmp_path):
    prepare(chat, tmp_path, partial(die_while_writing, 'map'), env=OFF)
    prepare(chat, tmp_path, env=OFF).succeeded()
    assert leftovers(tmp_path)


def test_a_silent_writer_on_another_host_is_cleaned_up_and_a_live_one_is_not(tmp_path):
    with CacheWriter(str(tmp_path)) as live:
        live_file = tmp_path / f'{live.temporary_prefix(str(tmp_path))}a'
        silent_file = tmp_path / 'tmp-gone-a'
        for path in (live_file, silent_file):
            path.touch()
        silent_journal = tmp_path / FOLDER / 'gone'
        silent_journal.write_text(f'{{"space": "elsewhere", "pid": 1}}\n{{"folder": "{tmp_path}"}}\n')
        with CacheWriter(str(tmp_path)):
            assert silent_file.exists()
        os.utime(silent_journal, (0, time.time() - 61))
        with CacheWriter(str(tmp_path)):
            assert live_file.exists()
            assert not silent_file.exists()
            assert not silent_journal.exists()


def flock_fails_with(code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    fcntl.flock = flock


def test_a_file_system_without_flock_works(chat, tmp_path):
    setup = partial(flock_fails_with, errno.ENOLCK)
    assert 'No locks available' in prepare(chat, tmp_path / 'unpatched', setup, env=OFF).errors[0]
    for env in (ON, None):
        prepare(chat, tmp_path, setup, nodes=2, env=env).succeeded()


def build_slowly_with_node_local_flock(folder):
    """Make two jobs start together and build slowly, with a `flock` that keeps out no other node."""
    from datasets.builder import ArrowBasedBuilder

    fcntl.flock = lambda *args: None
    build = ArrowBasedBuilder._prepare_split

    def slow_build(*args, **kwargs):
        sign_in(folder / 'builders')
        time.sleep(3)
        return build(*args, **kwargs)

    ArrowBasedBuilder._prepare_split = slow_build
    if os.environ['RANK'] == '0':
        wait_until(lambda: len(sign_in(folder / 'jobs')) == 2)


@pytest.mark.long
def test_two_jobs_share_one_cache_even_where_flock_is_local_to_a_node(chat, tmp_path):
    def run_two(folder, env):
        """Run two jobs at once. Return them, and the number of processes that built the dataset."""
        folder.mkdir()
        setup = partial(build_slowly_with_node_local_flock, folder)
        started = []
        for name in ('first', 'second'):
            started.append(start_preparing({**chat, 'output_dir': folder / name}, folder, setup, nodes=2, env=env))
        jobs = [job.wait() for job in started]
        assert len(signed_in(folder / 'jobs')) == 2, f'a job did not start:\n{jobs[0].output}\n{jobs[1].output}'
        return jobs, len(signed_in(folder / 'builders'))

    _, unpatched_builders = run_two(tmp_path / 'unpatched', OFF)
    assert unpatched_builders == 2
    jobs, builders = run_two(tmp_path / 'patched', ON)
    assert builders == 1
    jobs_with_reader, _ = run_two(tmp_path / 'reader', {})
    assert [job.succeeded().results for job in (*jobs, *jobs_with_reader)] == [jobs[0].results] * 4


@needs_mounts
@pytest.mark.parametrize('options, cause', [('size=64k', 'its disk is full'), ('ro', 'it is read-only')])
def test_a_cache_that_cannot_be_written_is_named(chat, tmp_path, options, cause):
    flags = {**chat, 'dataset': datasets.write_jsonl(tmp_path / 'big.jsonl', datasets.chat_rows(2000))}
    cache = tmp_path / 'modelscope'
    setup = partial(mount_privately, cache, '-t', 'tmpfs', '-o', options, 'tmpfs')
    assert 'MODELSCOPE_CACHE' not in prepare(flags, tmp_path, setup, env=OFF).errors[0]
    for error in prepare(flags, tmp_path, setup, ranks=2).errors:
        assert f'Cannot write to the dataset cache {cache}: {cause}. Fix that, or set MODELSCOPE_CACHE' in error


@needs_mounts
def test_a_read_only_cache_that_is_not_needed(chat, tmp_path):
    flags = {**chat, 'dataset': datasets.write_jsonl(tmp_path / 'folder/train.jsonl', datasets.chat_rows(8)).parent}
    setup = partial(mount_privately, tmp_path / 'modelscope', '-t', 'tmpfs', '-o', 'ro', 'tmpfs')
    unpatched = prepare(flags, tmp_path, setup, env=without('all')).succeeded().results[0]
    assert prepare(flags, tmp_path, setup, ranks=2).succeeded().results == [unpatched] * 2
