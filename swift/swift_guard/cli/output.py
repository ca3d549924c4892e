"""Printing that several commands share: labelled lines, JSON, progress messages and exit codes."""

import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.preflight.checks import BUG_NOTICE, NotChecked
from swift_guard.preflight.job import format_flags
from swift_guard.upstream import Json

FORMAT_VERSION = 1  # of every JSON report

# The exit codes of `plan`, `rehearse`, `verify` and `audit`.
EXIT_OK = 0
EXIT_FAULT = 1
EXIT_USAGE = 2  # as argparse exits
EXIT_NOT_CHECKED = 3

# In characters.
_PAGE_WIDTH = 110
_LABEL_WIDTH = 9


class _PipeTolerantStream:
    """A text stream that discards its output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignoring_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignoring_broken_pipe():
            self._stream.flush()

    @contextlib.contextmanager
    def _ignoring_broken_pipe(self) -> Iterator[None]:
        """If the pipe breaks in the block, point the stream at /dev/null, so that no later write or flush fails."""
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, 'w') as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


@contextlib.contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    """Let a command finish its work, and keep its exit code, when nobody reads its output any more."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            if stream is not None:  # a stream is None if the shell has closed it
                tolerant_stream: Any = _PipeTolerantStream(stream)
                stack.enter_context(redirect(tolerant_stream))
                stack.callback(tolerant_stream.flush)
        yield


@contextlib.contextmanager
def progress_messages() -> Iterator[Callable[[str], None]]:
    """Yield a function that prints a line on the current stderr, even after a sandbox has redirected stderr."""
    with open(os.dup(2), 'w') as terminal:
        tolerant_stream: Any = _PipeTolerantStream(terminal)
        yield lambda message: print(message, file=tolerant_stream, flush=True)


def say(label: str, text: str) -> None:
    """Print a label with its text beside it. The text is wrapped, but never within a flag or a path."""
    wrapped = textwrap.fill(
        label.ljust(_LABEL_WIDTH) + printable(text),
        _PAGE_WIDTH,
        subsequent_indent=' ' * _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapped)


def show_options(options: list[str]) -> None:
    """Print things that the user can try, of which one is enough."""
    for index, option in enumerate(options):
        say('  try' if index == 0 else '  or', option)


def show_problems(report: Json) -> None:
    """Print a report's warnings, its faults with their remedies, and the reason if the job was not checked."""
    for warning in report['warnings']:
        say('warning', warning)
    for fault in report['faults']:
        say('FAULT', fault['message'])
        show_options([format_flags(remedy) for remedy in fault['remedies']])
    if report.get('not_checked'):
        reason = report['not_checked']
        if BUG_NOTICE not in reason:
            reason += ' This is a limit of the check.'
        say('NOT CHECKED ', f'{reason} The job itself may be fine.')


def show_checks(report: Json) -> None:
    """Print the part that the reports of `rehearse` and `verify` share."""
    if report['changed']:
        say('changed', '; '.join(report['changed']))
    for check in report['checks']:
        label = 'FAULT' if check['status'] == 'fault' else check['status']
        say(label, f'{check["name"]}: {check["detail"]}')
    show_problems(report)
    print()


def print_json(report: Json) -> None:
    print(json.dumps({'format_version': FORMAT_VERSION, **report}, indent=2))


def check_and_show(make_report: Callable[[], Json], show_full_report: Callable[[Json], None], as_json: bool) -> int:
    """Check a job, print the report, and return the command's exit code.

    `show_full_report` is used only if the check got far enough to know the job's layout.
    """
    try:
        report = make_report()
    except NotChecked as error:
        report = {'ok': False, 'not_checked': str(error), 'faults': [], 'warnings': []}
    except SwiftGuardError as error:
        report = {'ok': False, 'faults': [{'message': str(error), 'remedies': []}], 'warnings': []}

    if as_json:
        print_json(report)
    elif 'layout' in report:
        show_full_report(report)
    else:
        show_problems(report)

    if report['ok']:
        return EXIT_OK
    if report.get('not_checked'):
        return EXIT_NOT_CHECKED
    return EXIT_FAULT
