"""Forked helpers, and making sure that none outlives its rank."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

_tying = False


class Helper:
    """Runs `work` in a forked process, which needs no imports and does not share the GIL."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._pid = os.fork()
        if self._pid == 0:
            try:
                work()
            finally:
                os._exit(0)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running() and time.monotonic() < deadline:
            time.sleep(0.02)

    def stop(self) -> None:
        if self._running():
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def _running(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            return os.waitpid(self._pid, os.WNOHANG)[0] == 0
        return False


def detach(keep: list[int]) -> None:
    """For a helper that must outlive its parent: no signal meant for the job ends it, and it holds no socket open."""
    gc.freeze()  # a collected object would close a number that has been given out again
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nowhere, standard)
    for descriptor in map(int, os.listdir('/dev/fd')):
        if descriptor > 2 and descriptor not in keep:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _after_fork() -> None:
    if _tying:
        threading.Thread(target=_exit_when_orphaned, args=(_forking_process,), daemon=True).start()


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
