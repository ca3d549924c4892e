"""List each patch and whether it applies here."""

import textwrap
from collections.abc import Sequence

from swift_guard import SwiftGuardError, settings
from swift_guard.activation import installation
from swift_guard.cli.output import print_json
from swift_guard.patches import AREAS
from swift_guard.patching import Patch, status
from swift_guard.patching.names import spelled_out
from swift_guard.patching.profiles import GROUPS
from swift_guard.upstream import Json

_DETAILS = {
    'fault': 'Fault',
    'versions': 'Releases',
    'stops_job': 'Stops a job when',
    'deletes': 'Deletes',
    'changes_numbers': 'Changes',
    'report': 'Report',
}


def run(as_json: bool, detail: bool = False, names: Sequence[str] = ()) -> int:
    problems = installation.installation_problems()
    rows = _chosen([_describe(area, patch) for area, patches in AREAS.items() for patch in patches], names)
    if as_json:
        print_json({'patches': rows})
    else:
        _print_by_group(rows, detail or bool(names))
    if problems:
        raise SwiftGuardError('\n'.join(problems))
    return 0


def _chosen(rows: list[Json], names: Sequence[str]) -> list[Json]:
    known = [*GROUPS, *(row['name'] for row in rows)]
    for name in names:
        if name not in known:
            raise SwiftGuardError(
                f'{name[:100]!r} is not a patch or a group.{settings.did_you_mean(name[:100], known)}'
            )
    return [row for row in rows if not names or row['name'] in names or row['group'] in names]


def _print_by_group(rows: list[Json], detail: bool) -> None:
    for group, purpose in GROUPS.items():
        members = [row for row in rows if row['group'] == group]
        if members:
            print(f'{group}: {purpose}')
        for row in members:
            with_reason = detail or row['status'] != status.ON
            print(f'  {row["name"]}: {row["status"]}' + (f'. {row["reason"]}' if with_reason else ''))
            if detail:
                _print_detail(row)


def _print_detail(row: Json) -> None:
    for key, label in _DETAILS.items():
        if row[key]:
            print(textwrap.fill(f'{label}: {row[key]}', 110, initial_indent=' ' * 6, subsequent_indent=' ' * 8))


def _describe(area: str, patch: Patch) -> Json:
    found = status.of(patch)
    return {
        **{key: getattr(patch, key) for key in ('name', 'group', 'fault', 'report', 'retire_when')},
        **{key: getattr(patch, key) for key in ('stops_job', 'deletes', 'changes_numbers')},
        'status': found.state,
        'reason': found.reason,
        'area': area,
        'versions': str(patch.versions),
        'targets': [*dict.fromkeys([*patch.targets(), *(wrap.target for wrap in patch.wrapped)])],
        'events': [event.name for event in patch.events()],
        'contract': patch.contract,
        'swaps': spelled_out(patch.swaps),
        'needs': spelled_out(patch.needs),
        'reads': patch.members_read(),
    }
