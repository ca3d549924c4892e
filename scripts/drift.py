"""Say in Markdown which patches no longer fit the installed upstream, and which may have lost their fault.

For a throw-away environment: it relabels the installed ms-swift as the supported release, so that the patches apply.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path
from xml.etree import ElementTree

from swift_guard.patches import PATCHES
from swift_guard.patching.versions import MS_SWIFT

_SHOWS_THE_FAULT = re.compile(r'stock|\bOFF\b|without\(')


def drifted() -> dict[str, str]:
    """Patch -> why. Upstream must have been imported with the patches off, or it would stop at the first."""
    import_module('swift.megatron')
    found = {}
    for patch in PATCHES:
        for wrap in patch.wrapped if patch.versions.match() or patch.versions is MS_SWIFT else ():
            try:
                if not wrap.module.startswith(('transformer_engine', 'mindspeed')):
                    wrap.apply(import_module(wrap.module))
            except Exception as error:
                found[patch.name] = str(error).partition('. Install')[0]
    return found


def failing_regression_tests() -> dict[str, str]:
    with tempfile.NamedTemporaryFile(suffix='.xml') as results:
        command = [sys.executable, '-m', 'pytest', '-n', '2', '--tb=short', f'--junitxml={results.name}']
        finished = subprocess.run([*command, 'tests/regression'], stdout=sys.stderr).returncode in (0, 1)
        if not finished:
            sys.exit('The regression tests did not run.')
        cases = ElementTree.parse(results.name).iter('testcase')
    found = {}
    for case in cases:
        for failure in (*case.iter('failure'), *case.iter('error')):
            patch = case.attrib['classname'].rpartition('.test_')[2].replace('_', '-')
            statement = next((line for line in (failure.text or '').splitlines() if line.startswith('    ')), '')
            gone = _SHOWS_THE_FAULT.search(statement + case.attrib['name'].partition('[')[2])
            found[patch] = f'{"may retire: stock no longer fails in" if gone else "fails"} `{case.attrib["name"]}`'
    return found


def relabel(distribution: metadata.Distribution) -> None:
    (file,) = (Path(str(file.locate())) for file in distribution.files or () if file.name == 'METADATA')
    text = file.read_text(encoding='utf-8').replace(
        f'\nVersion: {distribution.version}', f'\nVersion: {MS_SWIFT.first}'
    )
    file.write_text(text, encoding='utf-8')
    # We read the first such line, and Python keeps the last.
    source = Path(str(distribution.locate_file('swift/version.py')))
    source.write_text(f"__version__ = '{MS_SWIFT.first}'\n" + source.read_text(encoding='utf-8'), encoding='utf-8')


def main() -> None:
    installed = metadata.distribution(MS_SWIFT.distribution)
    print(f'## Patches against ms-swift {installed.version}\n', flush=True)
    os.environ.update(SWIFT_GUARD_DEVICE='cpu', SWIFT_GUARD_DISABLE='all')
    if found := drifted():
        print('These have drifted. Which can retire is tested once they fit again.\n')
    else:
        relabel(installed)
        found = failing_regression_tests()
    print('\n'.join(f'- `{name}`: {why}' for name, why in found.items()) or 'Every patch fits and is still needed.')
    sys.exit(bool(found))


if __name__ == '__main__':
    main()
