"""The files and the pipe that a rank's signal handlers write, and that its watchdog reads.

Python's `faulthandler` writes the stacks of all threads from inside a signal handler. It needs no GIL, so it works in a
rank that has crashed or is stuck in native code. But it can crash a process whose threads are running. It is therefore
triggered only in a rank that is ending anyway, and stack_sampler.py covers the other cases.

On Linux nothing here needs a disk, because a full disk may be the reason for the failure.
"""

import faulthandler
import fcntl
import os
import re
import signal
import tempfile
import threading
from typing import IO

from swift_guard.supervision import stacks

# The signal that makes a rank write its stacks. Schedulers and profilers do not use this real-time signal.
DUMP_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, 'SIGRTMIN') else signal.SIGUSR2

_MAX_DUMP_BYTES = 1 << 20
_PIPE_READ_BYTES = 64 << 10
_STDERR = 2
# One thread in a dump: its label, its id, and its indented frames.
_THREAD_SECTION = re.compile(r'^(Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)', re.MULTILINE)


class StackDumps:
    """The files to which a rank's signal handlers write its stacks, and the pipe that tells its watchdog of SIGTERM.

    Create this in the rank's main thread before the watchdog is forked, so that both processes have the files.
    """

    def __init__(self) -> None:
        self._crash_file = _open_file_in_memory()
        self._request_file = _open_file_in_memory()

        # The pipe tells the watchdog about SIGTERM. Neither a signal handler nor the watchdog may block on it.
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self._signal_reader = open(reader, 'rb', buffering=0)  # noqa: SIM115
        self.signal_writer = open(writer, 'wb', buffering=0)  # noqa: SIM115

        self.files = (self._crash_file, self._request_file, self._signal_reader, self.signal_writer)
        self._main_thread_id = threading.get_ident()
        self._faulthandler_was_enabled = faulthandler.is_enabled()

    # The following methods run in the rank.

    def install(self) -> None:
        """Install the signal handlers for crashes, for DUMP_SIGNAL and for SIGTERM."""
        faulthandler.enable(self._crash_file)
        faulthandler.register(DUMP_SIGNAL, self._request_file)
        self.record_fatal_sigterm()

    def record_fatal_sigterm(self) -> None:
        """Make SIGTERM write to the pipe before it ends the rank, so that the watchdog can tell it from SIGKILL."""
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, self.signal_writer, all_threads=False, chain=True)

    def stop_recording_sigterm(self) -> None:
        _unregister(signal.SIGTERM)

    def uninstall(self) -> None:
        """Remove the signal handlers, and close this process's copies of the files."""
        self.stop_recording_sigterm()
        _unregister(DUMP_SIGNAL)
        faulthandler.disable()
        if self._faulthandler_was_enabled:
            faulthandler.enable(_STDERR)
        # Close the files last, so that no handler can write to a closed descriptor.
        for file in self.files:
            file.close()

    # The following methods run in the watchdog.

    def sigterm_arrived(self) -> bool:
        """Return whether the rank has received SIGTERM since the previous call."""
        written = self._signal_reader.read(_PIPE_READ_BYTES) or b''
        # While the rank catches SIGTERM, Python writes the signal's number. Otherwise, faulthandler writes a stack.
        return signal.SIGTERM in written or b'Stack' in written

    def read_crash_dump(self) -> str:
        """Return what faulthandler wrote when the rank crashed, or ''."""
        return _read_from_start(self._crash_file)

    def read_requested_dump(self) -> str:
        """Return what faulthandler wrote after DUMP_SIGNAL, or ''."""
        return _read_from_start(self._request_file)

    def clear_requested_dump(self) -> None:
        self._request_file.truncate(0)

    def stack_from(self, dump: str) -> stacks.Stack:
        """Return the stack of the thread that crashed. If no Python thread crashed, return the main thread's stack."""
        is_crash = 'Fatal Python error' in dump
        stacks_by_thread: dict[int, stacks.Stack] = {}
        for label, thread_id, frame_lines in _THREAD_SECTION.findall(dump):
            stack = stacks.parse(frame_lines)
            if is_crash and label == 'Current thread' and stack:
                return stack
            stacks_by_thread.setdefault(int(thread_id, 16), stack)

        main_stack = stacks_by_thread.get(self._main_thread_id, [])
        return stacks.with_backward_thread(main_stack, stacks_by_thread.values())


def _open_file_in_memory() -> IO[bytes]:
    """Open a file without a name. It is in append mode, so writing starts at the beginning again after `truncate`."""
    if not hasattr(os, 'memfd_create'):  # macOS
        return tempfile.TemporaryFile('a+b')
    descriptor = os.memfd_create('swift-guard')
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, 'a+b', buffering=0)


def _read_from_start(file: IO[bytes]) -> str:
    # `pread` leaves the file position alone, which the rank and the watchdog share.
    return os.pread(file.fileno(), _MAX_DUMP_BYTES, 0).decode(errors='replace')


def _unregister(signal_number: int) -> None:
    """Remove faulthandler's handler for this signal, and keep a handler that the job has installed since."""
    # `faulthandler.unregister` restores the handler that it found at registration, which would replace the job's.
    handler = signal.getsignal(signal_number)
    faulthandler.unregister(signal_number)
    if handler not in (None, signal.SIG_DFL):
        signal.signal(signal_number, handler)
