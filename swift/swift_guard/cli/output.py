"""What the commands print alike."""

import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import as_flags
from swift_guard.upstream import Json

FORMAT_VERSION, NOT_CHECKED = 1, 3
_PAGE_WIDTH, _LABEL_WIDTH = 110, 9


class _OutlivingItsReader:
    """A text stream that discards its output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_after_a_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_after_a_broken_pipe():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_after_a_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, 'w') as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    """Let a command finish its work, and keep its exit code, when nobody reads its output any more."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            if stream is not None:  # None if the shell closed it
                tolerant: Any = _OutlivingItsReader(stream)
                stack.enter_context(redirect(tolerant))
                stack.callback(tolerant.flush)
        yield


@contextlib.contextmanager
def progress_messages() -> Iterator[Callable[[str], None]]:
    """Yield a function that prints a line on today's stderr, even after a sandbox has redirected it."""
    with open(os.dup(2), 'w') as terminal:
        tolerant: Any = _OutlivingItsReader(terminal)
        yield lambda message: print(message, file=tolerant, flush=True)


def say(label: str, text: str) -> None:
    line, indent = label.ljust(_LABEL_WIDTH) + printable(text), ' ' * _LABEL_WIDTH
    print(textwrap.fill(line, _PAGE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False))


def show_findings(report: Json) -> None:
    for warning in report['warnings']:
        say('warning', warning)
    for fault in report['faults']:
        say('FAULT', fault['message'])
        for index, remedy in enumerate(fault['remedies']):
            say('  or' if index else '  try', as_flags(remedy))
    if report.get('not_checked'):
        say('NOT CHECKED ', f'{report["not_checked"]} That is a limit of this check, and no verdict on the job.')


def show_checks(report: Json) -> None:
    if report['changed']:
        say('changed', '; '.join(report['changed']))
    for check in report['checks']:
        say('FAULT' if check['status'] == 'fault' else check['status'], f'{check["name"]}: {check["detail"]}')
    show_findings(report)
    print()


def print_json(report: Json) -> None:
    print(json.dumps({'format_version': FORMAT_VERSION, **report}, indent=2))


def check_and_show(check: Callable[[], Json], show: Callable[[Json], None], as_json: bool) -> int:
    """`show` is for a job that got as far as having a layout."""
    try:
        report = check()
    except NotChecked as error:
        report = {'ok': False, 'not_checked': str(error), 'faults': [], 'warnings': []}
    except SwiftGuardError as error:
        report = {'ok': False, 'faults': [{'message': str(error), 'remedies': []}], 'warnings': []}
    (print_json if as_json else show if 'layout' in report else show_findings)(report)
    return 0 if report['ok'] else NOT_CHECKED if report.get('not_checked') else 1
