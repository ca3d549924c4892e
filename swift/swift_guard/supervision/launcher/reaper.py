"""A process that outlives the launcher just long enough to end what the job has left behind."""

import contextlib
import gc
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from swift_guard.cluster import leftovers, mailbox
from swift_guard.cluster.children import Helper, detach, write_log
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import QUIET_VARIABLE
from swift_guard.run import timeline
from swift_guard.supervision.launcher import console

LAST_WORDS_SECONDS = 20  # for the watchdogs to report
RESTART_GRACE_SECONDS = 5
_WELL, _BADLY = b'0', b'1'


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


def _is_a_rank(process: psutil.Process, script: str) -> bool:
    """Or one of its forks."""
    with contextlib.suppress(psutil.Error):
        return script in process.cmdline() and not leftovers.is_helper(process)
    return False


@contextlib.contextmanager
def replacing_the_ranks() -> Iterator[None]:
    """Ends what a failed attempt has left, which may hold a device's memory. The block starts the next attempt."""
    earlier = _survivors(os.environ[mailbox.VARIABLE])
    yield
    ending = [
        each
        for each in earlier
        if not (leftovers.is_helper(each) or leftovers.may_outlive_job(each, job_succeeded=False))
    ]
    leftovers.warn_before_ending(ending)
    _signal([each for each in ending if each.is_running()], signal.SIGTERM)
    _signal(psutil.wait_procs(ending, timeout=RESTART_GRACE_SECONDS)[1], signal.SIGKILL)


def _reap(folder: str, script: str, pipe: int) -> None:
    detach(keep=[pipe])
    outcome = os.read(pipe, 1)
    if not outcome:
        mailbox.leave(mailbox.LAUNCHER_KILLED)
        ranks = [process for process in _survivors(folder) if _is_a_rank(process, script)]
        if ranks:
            write_log('ERROR', f'The launcher was killed. Ending {leftovers.describe(ranks)}.')
        _signal(ranks, signal.SIGKILL)

    def to_end() -> list[psutil.Process]:
        left, well = _survivors(folder), outcome == _WELL
        return [
            each
            for each in left
            if leftovers.is_helper(each) or not leftovers.may_outlive_job(each, job_succeeded=well)
        ]

    wait_until(lambda: not _survivors(folder), 0.5, 0.1)  # most end by themselves with their rank
    leftovers.warn_before_ending(ending := to_end())
    _signal(ending, signal.SIGTERM)  # which watchdogs ignore
    wait_until(lambda: not to_end(), LAST_WORDS_SECONDS, 0.2)
    _signal(to_end(), signal.SIGKILL)
    if kept := leftovers.describe([each for each in _survivors(folder) if each not in ending]):
        write_log('INFO', f'Left running: {kept}.')
    if outcome != _WELL and (verdict := mailbox.read(mailbox.DIAGNOSIS)):  # nothing of the job's can follow it now
        write_log('ERROR', verdict, on_new_line=True)
    elif outcome != _WELL and QUIET_VARIABLE in os.environ and mailbox.read(mailbox.STOPPED) is None:
        write_log('ERROR', 'The job has failed, with no verdict. See the end of the full log.', on_new_line=True)
    if path := mailbox.read(mailbox.TIMELINE):
        timeline.append(Path(path), 'exit', well=outcome == _WELL)
    shutil.rmtree(folder, ignore_errors=True)


def run_and_clear_up(job: Callable[[], int], script: str, *, quiet: bool = False) -> int:
    """`job` returns its exit code. Its ranks end with this process, however it dies. Opens the mailbox."""
    folder = os.environ[mailbox.VARIABLE] = tempfile.mkdtemp(prefix='swift-guard-')
    try:
        with console.quiet() if quiet else contextlib.nullcontext():
            return _run_with_a_reaper(job, folder, script)
    finally:
        del os.environ[mailbox.VARIABLE]
        gc.freeze()  # or Python would walk all of torch before it lets the launcher exit


def _run_with_a_reaper(job: Callable[[], int], folder: str, script: str) -> int:
    (reader, writer), outcome = os.pipe(), _BADLY
    reaper = Helper(lambda: _reap(folder, script, reader), 'clean-up process')
    try:
        code = job()
        outcome = _BADLY if code else _WELL
        return code
    finally:
        os.write(writer, outcome)
        reaper.wait(2 * LAST_WORDS_SECONDS)
        os.close(reader)
        os.close(writer)
