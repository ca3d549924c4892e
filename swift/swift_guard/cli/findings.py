"""Print the faults and warnings of `plan` and `rehearse`."""

import textwrap
from typing import Any

from swift_guard.errors import SwiftGuardError
from swift_guard.log import printable

_PAGE_WIDTH, _LABEL_WIDTH = 110, 9


def say(label: str, text: str) -> None:
    line, indent = label.ljust(_LABEL_WIDTH) + printable(text), ' ' * _LABEL_WIDTH
    print(textwrap.fill(line, _PAGE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False))


def show_findings(report: dict[str, Any]) -> None:
    from swift_guard.preflight.job import as_flags

    for warning in report['warnings']:
        say('warning', warning)
    for fault in report['faults']:
        say('FAULT', fault['message'])
        for index, remedy in enumerate(fault['remedies']):
            say('  or' if index else '  try', as_flags(remedy))


def refused(error: SwiftGuardError) -> dict[str, Any]:
    return {'ok': False, 'faults': [{'message': str(error), 'remedies': []}], 'warnings': []}
