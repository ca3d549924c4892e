"""A process that outlives the launcher just long enough to end everything the launcher started."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator

import psutil

from swift_guard.cluster.children import Helper, detach
from swift_guard.supervise import mailbox

LAST_WORDS_SECONDS = 20  # for the watchdogs to report


def _survivors(folder: str) -> list[psutil.Process]:
    """Found by their environment: torchrun gives each rank its own session, and orphans have no known parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(mailbox.VARIABLE) == folder:
                found.append(process)
    return found


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                os.killpg(process.pid, number)  # also reaches children that have replaced their environment
            else:
                process.send_signal(number)


def _reap(folder: str, launcher: int, pipe: int) -> None:
    detach(keep=[pipe])
    if not os.read(pipe, 1):
        mailbox.leave(mailbox.LAUNCHER_KILLED)
        everyone = _survivors(folder)
        ranks = []
        for process in everyone:
            with contextlib.suppress(psutil.Error):
                ranks += [process] if process.ppid() == launcher or process.parent() not in everyone else []
        _signal(ranks, signal.SIGKILL)
    _signal(_survivors(folder), signal.SIGTERM)  # which watchdogs ignore
    deadline = time.monotonic() + LAST_WORDS_SECONDS
    while _survivors(folder) and time.monotonic() < deadline:
        time.sleep(0.2)
    _signal(_survivors(folder), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def nothing_left_behind() -> Iterator[None]:
    """Processes started in the block end with it, or with this process, however it dies. Opens the mailbox."""
    launcher, folder = os.getpid(), tempfile.mkdtemp(prefix='swift-guard-')
    os.environ[mailbox.VARIABLE] = folder
    reader, writer = os.pipe()
    reaper = Helper(lambda: _reap(folder, launcher, reader))
    try:
        yield
    finally:
        os.write(writer, b'.')
        reaper.wait(2 * LAST_WORDS_SECONDS)
        os.close(reader)
        os.close(writer)
        del os.environ[mailbox.VARIABLE]
