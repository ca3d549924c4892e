"""Catch SIGTERM in this process only. A child that the job forks starts as it would without us."""

import os
import signal
import threading
from collections.abc import Callable

_undo: list[Callable[[], None]] = []
_forking = threading.local()


def undo_in_children(undo: Callable[[], None]) -> None:
    _undo.append(undo)


def forget(undo: Callable[[], None]) -> None:
    if undo in _undo:
        _undo.remove(undo)


def _hold_sigterm() -> None:
    """A child that is ended at once would otherwise take the signal while it still has our handler."""
    if _undo:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _release_sigterm() -> None:
    if (mask := vars(_forking).pop('mask', None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_afresh() -> None:
    try:
        while _undo:
            _undo.pop()()
    finally:
        _release_sigterm()


os.register_at_fork(before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_start_afresh)


class Catch:
    """`handler` runs once the main thread is back in Python. The pipe `wakeup` gets the signal's number at once."""

    def __init__(self, handler: Callable[[], None], wakeup: int) -> None:
        self._handler, self._wakeup = lambda *_: handler(), wakeup
        signal.signal(signal.SIGTERM, self._handler)
        signal.siginterrupt(signal.SIGTERM, False)
        if (theirs := signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
        undo_in_children(self.end)

    def in_force(self) -> bool:
        """False while the job has a handler of its own."""
        return signal.getsignal(signal.SIGTERM) is self._handler

    def end(self) -> None:
        forget(self.end)
        if self.in_force():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.close_pipe()

    def close_pipe(self) -> None:
        if (theirs := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(theirs)
