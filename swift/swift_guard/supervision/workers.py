"""Slurm signals every process of a job, and a rank cannot finish its step once its data-loading workers have died."""

import contextlib
import ctypes
import multiprocessing.sharedctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil

from swift_guard.supervision import signals

_needed = False
_shared: Any = None  # `_needed` as the workers see it, once there are any


@contextlib.contextmanager
def needed() -> Iterator[None]:
    """Within the block the workers outlast SIGTERM. A loader that is done with one tells it so through its queue."""
    rank = os.getpid()
    _set(True)
    try:
        yield
    finally:
        if os.getpid() == rank:
            _set(False)


def _set(value: bool) -> None:
    global _needed
    _needed = value
    if _shared is not None:
        _shared.value = value


class IgnoreOutsideSigterm:
    """A DataLoader's `worker_init_fn`, or another worker's target. A handler, unlike a mask, does not survive exec."""

    def __init__(self, then: Callable[..., object] | None) -> None:
        global _shared
        if _shared is None:
            _shared = multiprocessing.sharedctypes.RawValue(ctypes.c_bool, _needed)
        self._then, self._rank, self._needed = then, os.getpid(), _shared

    def __call__(self, *args: object) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        for end in (reader, writer):
            signals.undo_in_children(partial(os.close, end))
        catch = signals.Catch(self._exit_unless_needed, writer)
        threading.Thread(target=self._listen, args=(reader, catch), daemon=True).start()
        if self._then:
            self._then(*args)

    def _listen(self, reader: int, catch: signals.Catch) -> None:
        """For a worker that is stuck in native code, where no handler runs."""
        while numbers := os.read(reader, 64):
            if signal.SIGTERM in numbers and catch.in_force():
                self._exit_unless_needed()

    def _exit_unless_needed(self) -> None:
        if not (self._needed.value and psutil.pid_exists(self._rank)):
            os._exit(0)
