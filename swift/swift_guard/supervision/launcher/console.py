"""The quiet console: write all output to a file, and show only progress, warnings and diagnoses on the terminal.

The launcher redirects its stdout and stderr into a pipe, and the ranks inherit that pipe. A forked filter process reads
it. If the filter dies, a thread in the launcher takes over and shows everything.
"""

import contextlib
import os
import re
import select
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from swift_guard.cluster import identity, mailbox
from swift_guard.cluster.children import Helper, detach
from swift_guard.log import CONTINUED, QUIET_VARIABLE

MAX_LINE_BYTES = 64 << 10
# The longest time that the launcher waits for the filter to show the remaining output.
DRAIN_SECONDS = 2
_POLL_SECONDS = 0.2

# swift-guard's logger starts every line of a message except the first with this character.
_CONTINUATION_PREFIX = CONTINUED.encode()
# The messages that are shown: warnings and errors from ms-swift, and everything from swift-guard.
_IMPORTANT_MESSAGE = re.compile(rb'\[((WARNING|ERROR|CRITICAL):swift|[A-Z]+:swift-guard)\].*', re.DOTALL)

# ms-swift prints each logged step as a dict, such as {'loss': 1.5, 'iteration': '2/5'}.
_ITERATION = re.compile(rb"'iteration': '(\d+/\d+)'")
_KEY_AND_VALUE = re.compile(r"'(\w+)': '?([^,'}]+)")
_SHOWN_METRICS = ('loss', 'eval_loss', 'grad_norm', 'tokens_per_second', 'mfu', 'eta')


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Filter the output of this process and of all processes that it starts. The mailbox must be open."""
    output_reader, output_writer = os.pipe()
    # Nothing is ever written to this second pipe. Its reader gets end-of-file when the filter process is gone.
    liveness_reader, liveness_writer = os.pipe()
    original_stdout = os.dup(1)
    original_stderr = os.dup(2)

    Helper(lambda: _run_filter(output_reader, original_stdout, liveness_writer), 'console filter')
    os.close(liveness_writer)  # from now on, only the filter process holds this end
    standby = threading.Thread(
        target=_take_over_from_filter, args=(output_reader, os.dup(original_stdout), liveness_reader), daemon=True
    )
    standby.start()

    os.environ[QUIET_VARIABLE] = '1'
    os.environ['PYTHONUNBUFFERED'] = '1'  # Python would otherwise buffer its output to a pipe
    _redirect_output(output_writer, output_writer)
    try:
        yield
    finally:
        _redirect_output(original_stdout, original_stderr)
        del os.environ[QUIET_VARIABLE]
        for descriptor in (output_writer, original_stdout, original_stderr):
            os.close(descriptor)
        # The wait is limited, because the filter runs for as long as any leftover process holds the pipe.
        standby.join(DRAIN_SECONDS)


def _redirect_output(stdout: int, stderr: int) -> None:
    for stream, descriptor in ((sys.stdout, stdout), (sys.stderr, stderr)):
        stream.flush()
        os.dup2(descriptor, stream.fileno())


def _run_filter(pipe: int, terminal: int, liveness_writer: int) -> None:
    """Filter the job's output from `pipe` until the job has ended. This runs in the forked filter process."""
    detach(keep=[pipe, terminal, liveness_writer])
    _Filter(terminal).run(pipe)


class _Filter:
    """Copies all output to the log file, and the important lines to the terminal."""

    def __init__(self, terminal: int) -> None:
        self._terminal = terminal
        # The log stays in a temporary file until the ranks have said what their output folder is.
        self._log: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._log_is_in_output_dir = False
        self._unfinished_line = bytearray()
        self._last_shown_line = b''
        self._showing_message = False  # the current message's first line was shown, so its other lines are too

    def run(self, pipe: int) -> None:
        """Filter the pipe until every process that writes to it has ended."""
        while True:
            self._move_log_to_output_dir()
            readable, _, _ = select.select([pipe], [], [], _POLL_SECONDS)
            if not readable:
                continue
            chunk = os.read(pipe, MAX_LINE_BYTES)
            if not chunk:
                break

            plain_text = chunk.replace(_CONTINUATION_PREFIX, b'')
            try:
                self._log.write(plain_text)
            except OSError:  # the disk may be full, and the output must not be lost
                self._show(plain_text)
            else:
                self._filter_chunk(chunk)

        # If the job ended before it had an output folder, the terminal is the only place for the log.
        if not self._log_is_in_output_dir:
            self._log.seek(0)
            self._show(b'[INFO:swift-guard] No log file was created. The full log follows.\n' + self._log.read())

    def _show(self, text: bytes) -> None:
        _write_to_terminal(self._terminal, text)

    def _move_log_to_output_dir(self) -> None:
        """Copy the temporary log to the output folder and continue there, once that folder is known."""
        if self._log_is_in_output_dir:
            return
        path = _log_path()
        if path is None:
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open('ab', buffering=0)
            self._log.seek(0)
            shutil.copyfileobj(self._log, file)
            self._log = file
            self._log_is_in_output_dir = True
            self._show(os.fsencode(f'[INFO:swift-guard] The full log is in {path}\n'))

    def _filter_chunk(self, chunk: bytes) -> None:
        """Filter each line that the chunk completes. A line over MAX_LINE_BYTES is filtered in pieces."""
        *line_ends, rest = re.split(rb'[\r\n]', chunk)  # a progress bar ends its lines with a carriage return
        for line_end in line_ends:
            self._filter_line(bytes(self._unfinished_line) + line_end)
            self._unfinished_line.clear()
        self._unfinished_line += rest
        if len(self._unfinished_line) > MAX_LINE_BYTES:
            self._filter_line(bytes(self._unfinished_line))
            self._unfinished_line.clear()

    def _filter_line(self, line: bytes) -> None:
        """Show the line, or a short version of it, if it is important."""
        if line.startswith(_CONTINUATION_PREFIX):
            if self._showing_message:
                self._show(line.removeprefix(_CONTINUATION_PREFIX) + b'\n')
            return

        message = _IMPORTANT_MESSAGE.search(line)
        text = message[0] if message else _shorten_logged_step(line)
        # Several ranks often print the same warning. A message from swift-guard is always shown.
        is_repetition = text == self._last_shown_line and b':swift-guard]' not in line
        if text is None or is_repetition:
            self._showing_message = False
            return
        self._showing_message = True
        self._last_shown_line = text
        self._show(text + b'\n')


def _shorten_logged_step(line: bytes) -> bytes | None:
    """Turn the dict of a logged step into a line such as `step 2/5  loss 1.5`. Return None for any other line."""
    # Find the braces without a regular expression, which could backtrack for hours on a long line.
    start = line.find(b"{'")
    end = line.rfind(b'}')
    if not 0 <= start < end:
        return None
    logged_dict = line[start : end + 1]
    iteration = _ITERATION.search(logged_dict)
    if not iteration:
        return None

    values = dict(_KEY_AND_VALUE.findall(logged_dict.decode(errors='replace')))
    metrics = [f'{name} {values[name]}' for name in _SHOWN_METRICS if name in values]
    return '  '.join([f'step {iteration[1].decode()}', *metrics]).encode()


def _take_over_from_filter(pipe: int, terminal: int, liveness_reader: int) -> None:
    """Wait until the filter process has ended, and then pass on all further output without filtering it.

    This thread keeps the pipe open the entire time, so no rank fails with EPIPE when the filter dies.
    """
    os.read(liveness_reader, 1)
    chunk = os.read(pipe, MAX_LINE_BYTES)  # empty if the filter ended because the job did
    if chunk:
        warning = b"[WARNING:swift-guard] The quiet console's filter has died. All further output is shown.\n"
        _write_to_terminal(terminal, warning)

    while chunk:
        plain_text = chunk.replace(_CONTINUATION_PREFIX, b'')
        _write_to_terminal(terminal, plain_text)
        path = _log_path()
        if path is not None:
            with contextlib.suppress(OSError), path.open('ab') as log:
                log.write(plain_text)
        chunk = os.read(pipe, MAX_LINE_BYTES)

    for descriptor in (pipe, terminal, liveness_reader):
        os.close(descriptor)


def _write_to_terminal(terminal: int, text: bytes) -> None:
    with contextlib.suppress(OSError):  # a terminal that has gone away must not end the job
        os.write(terminal, text)


def _log_path() -> Path | None:
    """Return the file for this node's full output, or None while the output folder is unknown."""
    output_dir = mailbox.read(mailbox.OUTPUT_DIR)
    if not output_dir:
        return None
    return Path(output_dir, f'swift_guard_console-{identity.node()}.log')
