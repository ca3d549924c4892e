"""The quiet console: all output goes to a file, and only progress, warnings and verdicts to the terminal."""

import contextlib
import os
import re
import select
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from swift_guard.cluster import identity, mailbox
from swift_guard.cluster.children import Helper, detach
from swift_guard.log import CONTINUED, QUIET_VARIABLE

MAX_LINE_BYTES, DRAIN_SECONDS = 1 << 16, 2
_CONTINUED = CONTINUED.encode()
_SHOWN = re.compile(rb'\[((WARNING|ERROR|CRITICAL):swift|[A-Z]+:swift-guard)\].*', re.DOTALL)
_LOGGED = re.compile(rb"\{'.*'iteration': '(\d+/\d+)'.*\}")
_FIGURES = ('loss', 'eval_loss', 'grad_norm', 'tokens_per_second', 'mfu', 'eta')


def _progress(step: bytes, logged: bytes) -> bytes:
    values = dict(re.findall(r"'(\w+)': '?([^,'}]+)", logged.decode(errors='replace')))
    figures = (f'{name} {values[name]}' for name in _FIGURES if name in values)
    return '  '.join([f'step {step.decode()}', *figures]).encode()


class _Filter:
    def __init__(self, terminal: int) -> None:
        self._terminal, self._last_shown, self._showing = terminal, b'', False
        self._log: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # until the ranks name their folder
        self._in_place = False

    def _show(self, text: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._terminal, text)

    def _move_the_log(self) -> None:
        if self._in_place or not (folder := mailbox.read(mailbox.OUTPUT_DIR)):
            return
        path = Path(folder, f'swift_guard_console-{identity.node()}.log')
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
            found, logged = _SHOWN.search(line), _LOGGED.search(line)
            shown = found[0] if found else _progress(logged[1], logged[0]) if logged else None
            shown = None if shown == self._last_shown and b':swift-guard]' not in line else shown  # from another rank
            self._showing, self._last_shown = bool(shown), shown or self._last_shown
        if shown is not None:
            self._show(shown + b'\n')

    def run(self, pipe: int) -> None:
        rest = b''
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
            *lines, rest = re.split(rb'[\r\n]', rest[-MAX_LINE_BYTES:] + chunk)
            for line in lines:
                self._take(line)
        if not self._in_place:  # the job ended before it had a folder
            self._log.seek(0)
            self._show(b'[INFO:swift-guard] The full log:\n' + self._log.read())


def _filter(pipe: int, terminal: int) -> None:
    detach(keep=[pipe, terminal])
    _Filter(terminal).run(pipe)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For this process and all that it starts. The mailbox must be open."""
    (reader, writer), saved = os.pipe(), [os.dup(1), os.dup(2)]
    helper = Helper(lambda: _filter(reader, saved[0]), 'console')
    os.close(reader)
    os.environ.update({QUIET_VARIABLE: '1', 'PYTHONUNBUFFERED': '1'})

    def redirect(targets: list[int]) -> None:
        for stream, target in zip((sys.stdout, sys.stderr), targets, strict=True):
            stream.flush()
            os.dup2(target, stream.fileno())

    redirect([writer, writer])
    try:
        yield
    finally:
        redirect(saved)
        del os.environ[QUIET_VARIABLE]
        for number in (writer, *saved):
            os.close(number)
        helper.wait(DRAIN_SECONDS)  # it goes on for as long as a process that was left running may write
