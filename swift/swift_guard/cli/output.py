"""What the commands print alike."""

import json
import textwrap
from collections.abc import Callable

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import as_flags
from swift_guard.upstream import Json

FORMAT_VERSION, NOT_CHECKED = 1, 3
_PAGE_WIDTH, _LABEL_WIDTH = 110, 9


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
