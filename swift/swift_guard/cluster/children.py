"""Forked helpers, and making sure that none outlives its rank."""

import contextlib
import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from swift_guard.cluster.waiting import wait_until
from swift_guard.log import marked

PROCESS_NAME = 'swift-guard'

_tying = False
_log = 2


def say(level: str, text: str, *, own_line: bool = False) -> None:
    """A helper's log line. A forked process may find the logger's stream locked for ever."""
    start = '\n' if own_line else ''  # a progress bar leaves its line open
    with contextlib.suppress(OSError):
        os.write(_log, f'{start}[{level}:swift-guard] {marked(text)}\n'.encode(errors='backslashreplace'))


class Helper:
    """Runs `work` in a forked process, which needs no imports and does not share the GIL."""

    def __init__(self, work: Callable[[], None], name: str = 'helper') -> None:
        self._name, self._over = name, False
        self._pid = os.fork()
        if self._pid == 0:
            try:
                with contextlib.suppress(OSError):
                    Path('/proc/self/comm').write_text(PROCESS_NAME)
                work()
            except Exception:
                say('WARNING', f'Our {name} has failed, and the job goes on without it.\n{traceback.format_exc()}')
            finally:
                os._exit(0)

    def wait(self, seconds: float) -> None:
        wait_until(lambda: not self.running(), seconds, 0.02)

    def stop(self) -> None:
        if self.running():
            self._over = True
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def running(self) -> bool:
        if not self._over:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the job has collected it
                pid, status = self._pid, 0
            self._over |= pid != 0
            if os.WIFSIGNALED(status):
                cause = f'was killed by signal {os.WTERMSIG(status)}'
                say('WARNING', f'Our {self._name} {cause}. The job goes on without it.')
        return not self._over


def detach(keep: list[int]) -> None:
    """For a helper that must outlive its parent: no signal meant for the job ends it, and it holds no socket open."""
    global _log
    gc.freeze()  # a collected object would close a number that has been given out again
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    with contextlib.suppress(OSError):
        _log = os.dup(2)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in {0, 1, 2} - {*keep, _log}:
        os.dup2(nowhere, standard)
    for descriptor in map(int, os.listdir('/dev/fd')):
        if descriptor > 2 and descriptor not in (*keep, _log):
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def die_with(parent: int) -> None:
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()


def _after_fork() -> None:
    if _tying:
        die_with(_forking_process)


def _before_fork() -> None:
    global _forking_process
    _forking_process = os.getpid()


_forking_process = 0
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@contextlib.contextmanager
def children_die_with_parent() -> Iterator[None]:
    """For processes forked in the block. An orphaned `map` worker would keep its dead rank's sockets open."""
    global _tying
    previous, _tying = _tying, True
    try:
        yield
    finally:
        _tying = previous
