"""List each patch, and say whether it is on in this environment."""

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

_PAGE_WIDTH = 110  # columns
_MAX_NAME_LENGTH = 100  # characters of an unknown name that the error repeats

# What --detail prints: a key of a patch's description -> its label.
_DETAIL_LABELS = {
    'fault': 'Fault',
    'versions': 'Releases',
    'stops_job': 'Stops a job when',
    'deletes': 'Deletes',
    'changes_numbers': 'Changes',
    'report': 'Report',
}


def run(as_json: bool, detail: bool = False, names: Sequence[str] = ()) -> int:
    """Print the patches. Then raise if swift-guard is not installed correctly, so that the command fails."""
    problems = installation.installation_problems()
    descriptions = []
    for area, patches in AREAS.items():
        descriptions += [_describe(area, patch) for patch in patches]
    if names:
        descriptions = _select(descriptions, names)
        detail = True
    if as_json:
        print_json({'patches': descriptions})
    else:
        _print_by_group(descriptions, detail)
    if problems:
        raise SwiftGuardError('\n'.join(problems))
    return 0


def _describe(area: str, patch: Patch) -> Json:
    """Return a patch's entry in the JSON output."""
    patch_status = status.of(patch)
    # `wrapped` adds the functions that the patch reaches through events.
    targets = [*patch.targets(), *(wrap.target for wrap in patch.wrapped)]
    return {
        'name': patch.name,
        'group': patch.group,
        'fault': patch.fault,
        'report': patch.report,
        'retire_when': patch.retire_when,
        'stops_job': patch.stops_job,
        'deletes': patch.deletes,
        'changes_numbers': patch.changes_numbers,
        'status': patch_status.state,
        'reason': patch_status.reason,
        'area': area,
        'versions': str(patch.versions),
        'targets': list(dict.fromkeys(targets)),
        'events': [event.name for event in patch.events()],
        'contract': patch.contract,
        'swaps': spelled_out(patch.swaps),
        'needs': spelled_out(patch.needs),
        'reads': patch.members_read(),
    }


def _select(descriptions: list[Json], names: Sequence[str]) -> list[Json]:
    """Return the descriptions of the named patches and groups. Raise if a name is unknown."""
    known = [*GROUPS, *(patch['name'] for patch in descriptions)]
    for name in names:
        if name not in known:
            shortened = name[:_MAX_NAME_LENGTH]
            suggestion = settings.did_you_mean(shortened, known)
            raise SwiftGuardError(
                f'{shortened!r} is not a patch or a group.{suggestion} `swift-guard patches` lists all names.'
            )
    return [patch for patch in descriptions if patch['name'] in names or patch['group'] in names]


def _print_by_group(descriptions: list[Json], detail: bool) -> None:
    for group, purpose in GROUPS.items():
        members = [patch for patch in descriptions if patch['group'] == group]
        if members:
            print(f'{group}: {purpose}')
        for patch in members:
            _print_patch(patch, detail)


def _print_patch(patch: Json, detail: bool) -> None:
    """Print one line with the patch's status, and with `detail` also what the patch fixes and can do to a job."""
    line = f'  {patch["name"]}: {patch["status"]}'
    if detail or patch['status'] != status.ON:
        line += f'. {patch["reason"]}'
    print(line)
    if not detail:
        return
    for key, label in _DETAIL_LABELS.items():
        if patch[key]:
            text = f'{label}: {patch[key]}'
            print(textwrap.fill(text, _PAGE_WIDTH, initial_indent=' ' * 6, subsequent_indent=' ' * 8))
