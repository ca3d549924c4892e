"""List each patch and whether it applies here."""

import json
import textwrap

from swift_guard.errors import SwiftGuardError
from swift_guard.patches import PATCHES, check_disabled_names
from swift_guard.patching.installation import installation_problems

FORMAT_VERSION = 1


def run(as_json: bool) -> int:
    print(_json() if as_json else _table())
    check_disabled_names()
    if problems := installation_problems():
        raise SwiftGuardError('\n'.join(problems))
    return 0


def _json() -> str:
    rows = [
        {
            'name': patch.name,
            'status': patch.status(),
            'fault': patch.fault,
            'versions': str(patch.versions),
            'targets': patch.targets(),
            'report': patch.report,
            'retire_when': patch.retire_when,
        }
        for patch in PATCHES
    ]
    return json.dumps({'format_version': FORMAT_VERSION, 'patches': rows}, indent=2)


def _table() -> str:
    lines = []
    for patch in PATCHES:
        lines.append(f'{patch.name}: {patch.status()} (for {patch.versions})')
        lines += textwrap.wrap(patch.fault, 100, initial_indent='    ', subsequent_indent='    ')
    return '\n'.join(lines)
