"""Record the installed upstream as tested: python -m scripts.record_tested [PATCH ...]

Without arguments, it records the functions of ms-swift that the patches use. For each PATCH that changes numbers, it
also records the faulty functions, which turns the patch on for this release. Commit that only after the patch's
regression test has passed on this release.
"""

import json
import sys
from collections.abc import Iterable

from swift_guard.patches import PATCHES
from swift_guard.patching import Patch, names, source, status, tested


def _add(digests: dict[str, list[str]], function: str | None) -> None:
    if function and (digest := source.digest(function)):
        digests[function] = sorted({*digests.get(function, ()), digest})


def _lines(section: dict[str, object]) -> str:
    return ',\n'.join(f'{json.dumps(name)}: {json.dumps(section[name], sort_keys=True)}' for name in sorted(section))


def candidates() -> list[Patch]:
    """The patches that change numbers, and that are off here only because their faulty functions are not recorded."""
    compatible = (patch for patch in PATCHES if patch.fault_in and not patch.incompatibilities())
    return [patch for patch in compatible if patch.versions.match() and not patch.has_fault()]


def record(faulty: Iterable[Patch] = ()) -> None:
    known = tested.recorded()
    for patch in PATCHES:
        for name in status.used_names(patch):
            if name.startswith('swift.'):
                _add(known['functions'], name)
    for patch in faulty:
        for name in names.spelled_out(patch.fault_in):
            _add(known['faults'].setdefault(patch.name, {}), names.place_of(name))
        patch.check_again()
    sections = ', '.join(f'"{part}": {{\n{_lines(known[part])}\n}}' for part in ('faults', 'functions'))
    tested.FILE.write_text(f'{{"format_version": 2, {sections}}}\n', encoding='utf-8')


def main(wanted: list[str]) -> None:
    by_name = {patch.name: patch for patch in PATCHES if patch.fault_in}
    for name in wanted:
        if name not in by_name:
            sys.exit(f'{name} is not a patch that declares `fault_in`.')
        if not by_name[name].versions.match():
            sys.exit(f'{name} is for {by_name[name].versions}. Upstream has fixed its fault in the installed release.')
    record(by_name[name] for name in wanted)
    print('Not recorded for this release:', ' '.join(patch.name for patch in candidates()) or 'none')


if __name__ == '__main__':
    main(sys.argv[1:])
