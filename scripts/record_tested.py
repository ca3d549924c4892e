"""Record the installed upstream as tested, in swift_guard/patching/tested_digests.json.

Usage: python -m scripts.record_tested [PATCH ...]

Without arguments, this records a digest of each function of ms-swift that the patches use. For each PATCH that changes
numbers, it also records the faulty functions, which turns the patch on for this release. Commit that change only after
the patch's regression test has passed on this release.
"""

import json
import sys
from collections.abc import Iterable

from swift_guard.patches import PATCHES
from swift_guard.patching import Patch, names, source, status, tested


def _add_digest(digests: dict[str, list[str]], function: str | None) -> None:
    """Add the digest of the installed function to those that are known for it, if the function exists."""
    if not function:
        return
    digest = source.digest(function)
    if digest:
        digests[function] = sorted({*digests.get(function, ()), digest})


def _format_section(section: dict[str, object]) -> str:
    """Return a JSON object with one entry per line, so that a diff shows which functions have changed."""
    entries = [f'{json.dumps(name)}: {json.dumps(section[name], sort_keys=True)}' for name in sorted(section)]
    return '{\n' + ',\n'.join(entries) + '\n}'


def candidates() -> list[Patch]:
    """Return the patches that change numbers, and that are off only because their faulty functions are not recorded."""
    compatible = [patch for patch in PATCHES if patch.fault_in and not patch.incompatibilities()]
    return [patch for patch in compatible if patch.versions.match() and not patch.has_fault()]


def record(faulty: Iterable[Patch] = ()) -> None:
    """Record the functions that all patches use, and the faulty functions of the patches in `faulty`."""
    digests = tested.recorded()
    for patch in PATCHES:
        for name in status.used_names(patch):
            if name.startswith('swift.'):
                _add_digest(digests['functions'], name)
    for patch in faulty:
        for name in names.spelled_out(patch.fault_in):
            _add_digest(digests['faults'].setdefault(patch.name, {}), names.place_of(name))
        patch.check_again()
    faults = _format_section(digests['faults'])
    functions = _format_section(digests['functions'])
    tested.FILE.write_text(f'{{"format_version": 2, "faults": {faults}, "functions": {functions}}}\n', encoding='utf-8')


def main(patch_names: list[str]) -> None:
    """Check the names, record the digests, and list the patches that are still off for this release."""
    by_name = {patch.name: patch for patch in PATCHES if patch.fault_in}
    for name in patch_names:
        if name not in by_name:
            sys.exit(f'{name} is not a patch that declares `fault_in`. Choose from: {", ".join(by_name)}.')
        if not by_name[name].versions.match():
            sys.exit(f'{name} is for {by_name[name].versions}. Upstream has fixed its fault in the installed release.')
    record(by_name[name] for name in patch_names)
    print('Not recorded for this release:', ' '.join(patch.name for patch in candidates()) or 'none')


if __name__ == '__main__':
    main(sys.argv[1:])
