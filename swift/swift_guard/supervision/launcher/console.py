"""The quiet console: all output goes to a file, and only progress, warnings and verdicts to the terminal."""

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

MAX_LINE_BYTES, DRAIN_SECONDS = 1 << 16, 2
_CONTINUED = CONTINUED.encode()
_SHOWN = re.compile(rb'\[((WARNING|ERROR|CRITICAL):swift|[A-Z]+:swift-guard)\].*', re.DOTALL)
_ITERATION = re.compile(rb"'iteration': '(\d+/\d+)'")
_FIGURES = ('loss', 'eval_loss', 'grad_norm', 'tokens_per_second', 'mfu', 'eta')


def _write(descriptor: int, text: bytes) -> None:
    """Write the text. A terminal that has gone away must not end the job."""
    with contextlib.suppress(OSError):
        os.write(descriptor, text)


def _log_path() -> Path | None:
    """Return the file for this node's full output, once the ranks have named their folder."""
    folder = mailbox.read(mailbox.OUTPUT_DIR)
    if not folder:
        return None
    return Path(folder, f'swift_guard_console-{identity.node()}.log')


def _progress(line: bytes) -> bytes | None:
    """Shorten the dict that upstream prints for a logged step. Return None for any other line."""
    start = line.find(b"{'")
    end = line.rfind(b'}')
    if not 0 <= start < end:
        return None
    logged = line[start : end + 1]
    step = _ITERATION.search(logged)
    if not step:
        return None
    values = dict(re.findall(r"'(\w+)': '?([^,'}]+)", logged.decode(errors='replace')))
    figures = [f'{name} {values[name]}' for name in _FIGURES if name in values]
    return '  '.join([f'step {step[1].decode()}', *figures]).encode()


class _Filter:
    def __init__(self, terminal: int) -> None:
        self._terminal, self._last_shown, self._showing = terminal, b'', False
        self._log: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # until the ranks name their folder
        self._in_place = False
        self._unfinished_line = bytearray()

    def _show(self, text: bytes) -> None:
        _write(self._terminal, text)

    def _move_the_log(self) -> None:
        path = None if self._in_place else _log_path()
        if not path:
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open('ab', buffering=0)
            self._log.seek(0)
            shutil.copyfileobj(self._log, file)
            self._log, self._in_place = file, True
            self._show(os.fsencode(f'[INFO:swift-guard] The full log is in {path}\n'))

    def _take(self, line: bytes) -> None:
        if line.startswith(_CONTINUED):
            shown = line[1:] if self._showing else None
        else:
            message = _SHOWN.search(line)
            shown = message[0] if message else _progress(line)
            shown = None if shown == self._last_shown and b':swift-guard]' not in line else shown  # from another rank
            self._showing, self._last_shown = bool(shown), shown or self._last_shown
        if shown is not None:
            self._show(shown + b'\n')

    def _take_chunk(self, chunk: bytes) -> None:
        """Filter each line that the chunk completes. A line over MAX_LINE_BYTES is filtered in pieces."""
        *line_ends, rest = re.split(rb'[\r\n]', chunk)
        for end in line_ends:
            self._take(bytes(self._unfinished_line) + end)
            self._unfinished_line.clear()
        self._unfinished_line += rest
        if len(self._unfinished_line) > MAX_LINE_BYTES:
            self._take(bytes(self._unfinished_line))
            self._unfinished_line.clear()

    def run(self, pipe: int) -> None:
        while True:
            self._move_the_log()
            if not select.select([pipe], [], [], 0.2)[0]:
                continue
            if not (chunk := os.read(pipe, MAX_LINE_BYTES)):
                break
            try:
                self._log.write(chunk.replace(_CONTINUED, b''))
            except OSError:  # nothing may be lost with a full disk
                self._show(chunk.replace(_CONTINUED, b''))
                continue
            self._take_chunk(chunk)
        if not self._in_place:  # the job ended before it had a folder
            self._log.seek(0)
            self._show(b'[INFO:swift-guard] The full log:\n' + self._log.read())


def _filter(pipe: int, terminal: int, lifeline: int) -> None:
    detach(keep=[pipe, terminal, lifeline])
    _Filter(terminal).run(pipe)


def _take_over(pipe: int, terminal: int, lifeline: int) -> None:
    """Wait until the filter's process has ended, and then pass on whatever output still comes, unfiltered.

    Only that process holds the other end of `lifeline`. As this thread keeps `pipe` open, no rank gets EPIPE.
    """
    os.read(lifeline, 1)
    chunk = os.read(pipe, MAX_LINE_BYTES)  # empty if the filter ended because the job did
    if chunk:
        _write(terminal, b"[WARNING:swift-guard] The quiet console's filter has died. All further output is shown.\n")
    while chunk:
        text = chunk.replace(_CONTINUED, b'')
        _write(terminal, text)
        if path := _log_path():
            with contextlib.suppress(OSError), path.open('ab') as log:
                log.write(text)
        chunk = os.read(pipe, MAX_LINE_BYTES)
    for descriptor in (pipe, terminal, lifeline):
        os.close(descriptor)


def _redirect(stdout: int, stderr: int) -> None:
    for stream, target in ((sys.stdout, stdout), (sys.stderr, stderr)):
        stream.flush()
        os.dup2(target, stream.fileno())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Filter the output of this process and of all that it starts. The mailbox must be open."""
    reader, writer = os.pipe()
    lifeline, held_by_the_filter = os.pipe()
    stdout = os.dup(1)
    stderr = os.dup(2)
    Helper(lambda: _filter(reader, stdout, held_by_the_filter), 'console')
    os.close(held_by_the_filter)
    standby = threading.Thread(target=_take_over, args=(reader, os.dup(stdout), lifeline), daemon=True)
    standby.start()
    os.environ.update({QUIET_VARIABLE: '1', 'PYTHONUNBUFFERED': '1'})
    _redirect(writer, writer)
    try:
        yield
    finally:
        _redirect(stdout, stderr)
        del os.environ[QUIET_VARIABLE]
        for descriptor in (writer, stdout, stderr):
            os.close(descriptor)
        standby.join(DRAIN_SECONDS)  # the filter goes on for as long as a process that was left running may write
