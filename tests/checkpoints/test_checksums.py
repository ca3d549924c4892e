"""The background work for checksums stays bounded on a slow disk, and a wait for it says what is left."""

import os
import threading
from types import SimpleNamespace

import pytest
import xxhash

from swift_guard.checkpoints import checksums, checksums_as_written
from swift_guard.run import completion


@pytest.fixture
def disk(monkeypatch):
    """Return a disk whose flushes block until `responds` is set, and the messages that are logged."""
    disk = SimpleNamespace(responds=threading.Event(), flushed=[], messages=[])

    def flush(path):
        disk.responds.wait()
        disk.flushed.append(path)

    monkeypatch.setattr(checksums, 'flush_to_disk', flush)
    monkeypatch.setattr(checksums, 'logger', SimpleNamespace(info=disk.messages.append, warning=disk.messages.append))
    yield disk
    disk.responds.set()
    checksums.wait(60)


def save(output_dir, step):
    folder = completion.folder_of(output_dir, step)
    completion.begin(folder)
    (folder / 'model.safetensors').write_bytes(bytes(200_000))
    completion.finish(folder)
    checksums.start(folder)
    return folder


def steps_with_checksums(folders):
    return [completion.step_of(folder) for folder in folders if checksums.KEY in completion.marker(folder)]


def test_a_slow_disk_does_not_pile_up_tasks(disk, tmp_path):
    threads_before = threading.active_count()
    folders = [save(tmp_path, step) for step in range(1, 9)]
    assert threading.active_count() <= threads_before + 2
    assert steps_with_checksums(folders) == []  # Nothing is recorded before it is flushed.

    disk.responds.set()
    checksums.wait(60)
    assert [path.parent.name for path in disk.flushed] == ['checkpoint-1', 'checkpoint-8', 'checkpoint-7']
    assert steps_with_checksums(folders) == [1, 7, 8]
    assert sum('gets no checksums' in message for message in disk.messages) == 5


def test_a_disk_that_keeps_up_skips_no_checkpoint(disk, tmp_path):
    disk.responds.set()
    folders = []
    for step in range(1, 6):
        folders.append(save(tmp_path, step))
        checksums.wait(60)
    assert steps_with_checksums(folders) == [1, 2, 3, 4, 5]
    assert not any('gets no checksums' in message for message in disk.messages)


def test_a_wait_says_what_is_left_and_ends_at_its_limit(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, '_FIRST_MESSAGE_SECONDS', 0)
    save(tmp_path, 1)
    save(tmp_path, 2)
    checksums.wait(0.2)
    left = 'the checksums of checkpoint-1, checkpoint-2 (left to read or flush: 0.4 MB in 2 files)'
    assert disk.messages[0] == f'Waiting for {left}. The limit is 0.2 s in total.'
    assert disk.messages[1].startswith(f'Stopped waiting for {left} after 0.2 s.')


@pytest.mark.parametrize('rewritten', [False, True])
def test_a_rewrite_within_a_second_is_noticed_if_times_are_whole_seconds(disk, tmp_path, rewritten):
    disk.responds.set()
    path = tmp_path / 'iter_0000001/__0_0.distcp'
    path.parent.mkdir()

    def write(content):
        path.write_bytes(content)
        os.utime(path, (1_000_000, 1_000_000))

    write(b'old')
    result = SimpleNamespace(swift_guard_checksum_v1=(path.name, 'from memory', 3))
    checksums_as_written.remember_from_results(path.parent, [[result]])
    expected = 'from memory'
    if rewritten:
        write(b'new')
        expected = xxhash.xxh3_128_hexdigest(b'new')
    completion.finish(tmp_path)
    checksums.start(tmp_path)
    checksums.wait(60)
    assert completion.marker(tmp_path)[checksums.KEY] == {'iter_0000001/__0_0.distcp': expected}
    assert disk.flushed == [path]
