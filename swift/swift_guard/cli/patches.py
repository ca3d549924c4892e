"""List each patch and whether it applies here."""

import textwrap

from swift_guard import SwiftGuardError, activation
from swift_guard.cli.output import print_json
from swift_guard.patches import AREAS
from swift_guard.patching import Patch, status
from swift_guard.patching.names import spelled_out
from swift_guard.upstream import Json


def run(as_json: bool) -> int:
    problems = activation.installation_problems()
    rows = [_describe(area, patch) for area, patches in AREAS.items() for patch in patches]
    if as_json:
        print_json({'patches': rows})
    for row in () if as_json else rows:
        print(f'{row["name"]}: {row["status"]} (for {row["versions"]}). {row["reason"]}')
        print(textwrap.fill(row['fault'], 100, initial_indent='    ', subsequent_indent='    '))
    if problems:
        raise SwiftGuardError('\n'.join(problems))
    return 0


def _describe(area: str, patch: Patch) -> Json:
    found = status.of(patch)
    return {
        **{key: getattr(patch, key) for key in ('name', 'fault', 'report', 'retire_when')},
        'status': found.state,
        'reason': found.reason,
        'area': area,
        'versions': str(patch.versions),
        'targets': patch.targets(),
        'swaps': spelled_out(patch.swaps),
        'needs': spelled_out(patch.needs),
        'reads': patch.members_read(),
    }
