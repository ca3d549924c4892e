"""Say in Markdown which patches no longer fit the installed upstream, and which may have lost their fault.

For a throw-away checkout: it records the installed ms-swift as tested, so that every patch applies.
"""

import re
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

from scripts.locations import regression_test_of
from scripts.record_tested import candidates, record
from swift_guard.activation import installation
from swift_guard.patches import ALWAYS, PATCHES
from swift_guard.patching import status
from swift_guard.patching.versions import installed_version
from swift_guard.preflight import changes

_SHOWS_THE_FAULT = re.compile(r'stock|\bOFF\b|without\(')


def failing_regression_tests() -> dict[str, str]:
    with tempfile.NamedTemporaryFile(suffix='.xml') as results:
        command = [sys.executable, '-m', 'pytest', '-n', '2', '--tb=short', f'--junitxml={results.name}']
        finished = subprocess.run(
            [*command, *(regression_test_of(patch.name) for patch in PATCHES)], stdout=sys.stderr
        ).returncode in (0, 1)
        if not finished:
            sys.exit('The regression tests did not run.')
        cases = ElementTree.parse(results.name).iter('testcase')
    found = {}
    for case in cases:
        for failure in (*case.iter('failure'), *case.iter('error')):
            patch = case.attrib['classname'].rpartition('.test_patch_')[2].replace('_', '-')
            statement = next((line for line in (failure.text or '').splitlines() if line.startswith('    ')), '')
            gone = _SHOWS_THE_FAULT.search(statement + case.attrib['name'].partition('[')[2])
            found[patch] = f'{"may retire: stock no longer fails in" if gone else "fails"} `{case.attrib["name"]}`'
    return found


def incompatible() -> list[str]:
    """List what no longer matches upstream. A patch whose fault upstream has fixed need not match."""
    needed = [patch for patch in PATCHES if patch.versions.match()]
    hook_sets = [*needed, *ALWAYS, changes.PREPARING, changes.CHECKING]
    return [f'`{hooks.name}`: {status.incompatibility(hooks)}' for hooks in hook_sets if hooks.incompatibilities()]


def main() -> None:
    print(f'## Patches against ms-swift {installed_version("ms-swift")}\n', flush=True)
    if found := incompatible():
        print('These have drifted. Which patches can retire is tested once all are compatible again.\n')
    else:
        print(installation.caution() or '', end='\n\n', flush=True)
        record(candidates())
        found = [f'`{name}`: {why}' for name, why in failing_regression_tests().items()]
    print('\n'.join(f'- {line}' for line in found) or 'Every patch fits and is still needed.')
    sys.exit(bool(found))


if __name__ == '__main__':
    main()
