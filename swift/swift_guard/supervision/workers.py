"""Keep a rank's data loading workers alive after SIGTERM, for as long as the rank is training.

Slurm sends SIGTERM to every process of a job. A rank whose workers have died cannot finish its step, and so cannot save
a checkpoint. Outside training, a worker must still exit on SIGTERM, because its rank uses that signal to end it.
"""

import contextlib
import ctypes
import multiprocessing.managers
import multiprocessing.sharedctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil

from swift_guard.supervision import signals

_PIPE_READ_BYTES = 64

_workers_needed = False
# A copy of `_workers_needed` in memory that the workers share. It is created together with the first worker.
_shared_flag: Any = None


@contextlib.contextmanager
def surviving_sigterm() -> Iterator[None]:
    """Make the workers ignore SIGTERM during the block. A data loader can still end a worker through its queue."""
    rank_pid = os.getpid()
    _set_workers_needed(True)
    try:
        yield
    finally:
        if os.getpid() == rank_pid:  # a forked child that calls sys.exit also passes through here
            _set_workers_needed(False)


def _set_workers_needed(needed: bool) -> None:
    global _workers_needed
    _workers_needed = needed
    if _shared_flag is not None:
        _shared_flag.value = needed


class SurviveSigterm:
    """Wraps a function that runs at the start of a worker, such as a DataLoader's `worker_init_fn`.

    Create the wrapper in the rank. In the worker, it installs a SIGTERM handler and then calls the function.

    Blocking or ignoring the signal would be simpler. But both would be inherited by any program that the worker
    executes, whereas a handler is not.
    """

    def __init__(self, function: Callable[..., object] | None) -> None:
        global _shared_flag
        if _shared_flag is None:
            _shared_flag = multiprocessing.sharedctypes.RawValue(ctypes.c_bool, _workers_needed)
        self._function = function
        self._rank_pid = os.getpid()
        # A worker that is spawned, not forked, gets the flag only through this attribute.
        self._workers_needed = _shared_flag

    def __call__(self, *args: object) -> None:
        """Install the handler in this worker, and call the wrapped function."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signals.undo_in_children(partial(os.close, reader))
        signals.undo_in_children(partial(os.close, writer))
        catcher = signals.SigtermCatcher(self._exit_unless_needed, writer)
        threading.Thread(target=self._watch_signal_pipe, args=(reader, catcher), daemon=True).start()
        if self._function:
            self._function(*args)

    def _watch_signal_pipe(self, reader: int, catcher: signals.SigtermCatcher) -> None:
        """React to SIGTERM even while the worker is stuck in native code, where Python runs no handler."""
        while True:
            signal_numbers = os.read(reader, _PIPE_READ_BYTES)
            if not signal_numbers:
                return
            if signal.SIGTERM in signal_numbers and catcher.is_installed():
                self._exit_unless_needed()

    def _exit_unless_needed(self) -> None:
        is_needed = self._workers_needed.value and psutil.pid_exists(self._rank_pid)
        if not is_needed:
            os._exit(0)


def queue_that_survives_sigterm() -> Any:
    """Return a queue in a new manager process, which survives SIGTERM for as long as this rank is training."""
    manager = multiprocessing.managers.SyncManager(ctx=multiprocessing.get_context('spawn'))
    manager.start(SurviveSigterm(None))
    return manager.Queue()  # The queue keeps its manager alive.
