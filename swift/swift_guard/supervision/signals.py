"""Catch SIGTERM in this process only.

A forked child inherits its parent's signal handlers. A child that inherited swift-guard's handler would survive
`Process.terminate()`, and the job would wait for that child forever. So everything that swift-guard installs registers
a function that undoes it, and each forked child runs those functions first.
"""

import os
import signal
import threading
from collections.abc import Callable

_NO_WAKEUP_FD = -1

_undo_functions: list[Callable[[], None]] = []
# The signal mask belongs to a thread, and several threads may fork at the same time.
_forking_thread = threading.local()


def undo_in_children(undo: Callable[[], None]) -> None:
    """Run this function in each child that is forked from now on. The newest function runs first."""
    _undo_functions.append(undo)


def cancel_undo(undo: Callable[[], None]) -> None:
    """Remove a function that was given to `undo_in_children`, if it is still registered."""
    if undo in _undo_functions:
        _undo_functions.remove(undo)


def _block_sigterm() -> None:
    """Block SIGTERM during a fork.

    A parent may terminate its child right after the fork, before the child has removed the inherited handler. That
    handler would swallow the signal. A blocked signal stays pending until the handler is gone.
    """
    if _undo_functions:
        _forking_thread.previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _restore_signal_mask() -> None:
    previous_mask = vars(_forking_thread).pop('previous_mask', None)
    if previous_mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _undo_in_child() -> None:
    try:
        while _undo_functions:
            undo = _undo_functions.pop()
            undo()
    finally:
        _restore_signal_mask()


os.register_at_fork(before=_block_sigterm, after_in_parent=_restore_signal_mask, after_in_child=_undo_in_child)


class SigtermCatcher:
    """Installs a SIGTERM handler that forked children do not inherit.

    Python runs `handler` only when the main thread next executes Python code, which can be much later. The pipe
    `wakeup_fd` receives the signal's number at once, so another thread or process can react earlier.
    """

    def __init__(self, handler: Callable[[], None], wakeup_fd: int) -> None:
        self._handler = lambda *_: handler()
        self._wakeup_fd = wakeup_fd
        signal.signal(signal.SIGTERM, self._handler)
        # Restart interrupted system calls, because native libraries may not expect EINTR. `signal.signal` resets this
        # option, so it must come second.
        signal.siginterrupt(signal.SIGTERM, False)

        # A process has only one wakeup descriptor, and only setting it reveals the previous one. If the job already
        # has one, as with asyncio, the job keeps it.
        previous_fd = signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        if previous_fd != _NO_WAKEUP_FD:
            signal.set_wakeup_fd(previous_fd)
        undo_in_children(self.uninstall)

    def is_installed(self) -> bool:
        """Return False if the job has since installed its own handler."""
        return signal.getsignal(signal.SIGTERM) is self._handler

    def uninstall(self) -> None:
        """Restore the default handling of SIGTERM. A handler that the job has installed stays."""
        cancel_undo(self.uninstall)
        if self.is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.release_wakeup_pipe()

    def release_wakeup_pipe(self) -> None:
        """Stop writing signal numbers to the pipe. A wakeup descriptor that the job has set stays."""
        previous_fd = signal.set_wakeup_fd(_NO_WAKEUP_FD)
        if previous_fd != self._wakeup_fd:
            signal.set_wakeup_fd(previous_fd)
