"""A process that the job forks does not inherit the timeline's open file."""

import contextlib
import os
import threading
import time
from pathlib import Path

import psutil

from swift_guard.run import timeline
from tests.harness.ranks import in_process


def fork_during_a_write(folder, write_seconds, wait_seconds):
    """Fork while the writer has the file open, as on a slow disk. Return whether the child has the file open too."""
    timeline.FORK_WAIT_SECONDS = wait_seconds
    timeline.begin(str(folder))
    is_open = threading.Event()
    open_file = Path.open

    @contextlib.contextmanager
    def open_slowly(path, *args, **kwargs):
        with open_file(path, *args, **kwargs) as file:
            is_open.set()
            time.sleep(write_seconds)
            yield file

    Path.open = open_slowly
    timeline.note('step')
    assert is_open.wait(30)
    Path.open = open_file
    child = os.fork()
    if child == 0:
        os._exit(any(file.path.endswith(timeline.FILE_NAME) for file in psutil.Process().open_files()))
    _, status = os.waitpid(child, 0)
    return bool(os.waitstatus_to_exitcode(status))


def test_a_fork_waits_until_the_file_is_closed(tmp_path):
    assert not in_process(fork_during_a_write, tmp_path, 0.5, 30)


def test_a_hung_disk_does_not_block_a_fork(tmp_path):
    assert in_process(fork_during_a_write, tmp_path, 600, 0.01)
