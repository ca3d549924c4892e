"""Fork helper processes, and end child processes whose parent has died."""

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

# The name that `top` shows for a helper. leftovers.py recognizes helpers by it.
PROCESS_NAME = 'swift-guard'

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_EXIT_POLL_SECONDS = 0.02
_ORPHAN_POLL_SECONDS = 0.5

_log_descriptor = _STDERR  # `detach` replaces it with a copy
_children_must_die_with_parent = False
_forking_pid = 0


def write_log(level: str, text: str, *, on_new_line: bool = False) -> None:
    """Write a log line without the `logging` module. Helper processes must log this way.

    Another thread may have held the lock of the logger's stream during the fork. In the child, nothing releases it.
    Pass `on_new_line` if a progress bar may have left its line unfinished.
    """
    line = f'[{level}:swift-guard] {marked(text)}\n'
    if on_new_line:
        line = '\n' + line
    with contextlib.suppress(OSError):
        os.write(_log_descriptor, line.encode(errors='backslashreplace'))


class Helper:
    """Runs `work` in a forked process. `name` describes that process in warnings.

    A forked process starts without importing anything again. Unlike a thread, it runs while its parent holds the GIL.
    """

    def __init__(self, work: Callable[[], None], name: str = 'helper') -> None:
        self._name = name
        self._has_ended = False
        self._pid = os.fork()
        if self._pid != 0:
            return

        # Only the child gets here.
        try:
            with contextlib.suppress(OSError):
                Path('/proc/self/comm').write_text(PROCESS_NAME)
            work()
        except Exception:
            write_log(
                'WARNING',
                f"swift-guard's {name} has failed. The job continues without it. Please report this error.\n"
                f'{traceback.format_exc()}',
            )
        finally:
            # The child must never return into its parent's code, or run its parent's exit handlers.
            os._exit(0)

    def wait(self, seconds: float) -> None:
        """Wait until the process has ended, for at most this long."""
        wait_until(lambda: not self.running(), seconds, _EXIT_POLL_SECONDS)

    def stop(self) -> None:
        """Kill the process and wait for it."""
        # Check first: once the process has been waited for, its id may belong to another process.
        if not self.running():
            return
        self._has_ended = True
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)

    def running(self) -> bool:
        """Return whether the process is still running. Warn, once, if something else has killed it."""
        if self._has_ended:
            return False
        try:
            ended_pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
        except ChildProcessError:  # the job's own code has already waited for the process
            self._has_ended = True
            return False

        if ended_pid != 0:
            self._has_ended = True
        if os.WIFSIGNALED(wait_status):
            write_log(
                'WARNING',
                f"swift-guard's {self._name} was killed by signal {os.WTERMSIG(wait_status)}. "
                "The job continues without that process. To find the cause, see `dmesg` and the scheduler's log.",
            )
        return not self._has_ended


def detach(keep: list[int]) -> None:
    """Prepare this helper process to outlive its parent. Close all file descriptors except those in `keep`.

    Afterwards, the signals that end the job do not end the helper. The helper also holds none of its parent's sockets
    open, which would hide the parent's death from the other ranks.
    """
    global _log_descriptor

    # The parent's file objects still refer to the descriptors that are closed below. If the garbage collector freed
    # one, it would close that number again, although the number may by then belong to a new file.
    gc.freeze()

    os.setsid()
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)

    # Copy stderr before it is redirected, so that `write_log` still works.
    with contextlib.suppress(OSError):
        _log_descriptor = os.dup(_STDERR)
    needed_descriptors = {*keep, _log_descriptor}

    null_device = os.open(os.devnull, os.O_RDWR)
    for descriptor in {_STDIN, _STDOUT, _STDERR} - needed_descriptors:
        os.dup2(null_device, descriptor)
    for descriptor in map(int, os.listdir('/dev/fd')):
        if descriptor > _STDERR and descriptor not in needed_descriptors:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def die_with(parent: int) -> None:
    """Make this process exit soon after its parent, whose process id is `parent`, has died."""
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_ORPHAN_POLL_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def children_die_with_parent() -> Iterator[None]:
    """Make every process that is forked during the block exit when its parent dies.

    An orphaned worker of `Dataset.map` would otherwise keep its dead rank's sockets open.
    """
    global _children_must_die_with_parent
    previous = _children_must_die_with_parent
    _children_must_die_with_parent = True
    try:
        yield
    finally:
        _children_must_die_with_parent = previous


def _before_fork() -> None:
    # The parent records its own id. The child cannot ask for it, because the parent may have died by then.
    global _forking_pid
    _forking_pid = os.getpid()


def _after_fork_in_child() -> None:
    if _children_must_die_with_parent:
        die_with(_forking_pid)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
