"""Report in Markdown which patches no longer match the installed upstream, and which may no longer be needed.

Usage: python -m scripts.drift

Run this only in a checkout that will be thrown away. It records the installed ms-swift as tested, so that every patch
applies. The exit code is 1 if any patch is listed.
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

# The words by which a statement in a regression test, or a test's parameters, refer to a run with the patch off.
_PATCH_IS_OFF = re.compile(r'unpatched|\bOFF\b|without\(')
_PYTEST_RAN_THE_TESTS = (0, 1)  # pytest's exit codes for "all passed" and "some failed"


def run_regression_tests() -> list[ElementTree.Element]:
    """Run the regression test of every patch, and return the test cases of pytest's JUnit report."""
    files = [regression_test_of(patch.name) for patch in PATCHES]
    with tempfile.NamedTemporaryFile(suffix='.xml') as report:
        command = [sys.executable, '-m', 'pytest', '-n', '2', '--tb=short', f'--junitxml={report.name}', *files]
        exit_code = subprocess.run(command, stdout=sys.stderr).returncode  # stdout is for the Markdown
        if exit_code not in _PYTEST_RAN_THE_TESTS:
            sys.exit(f'The regression tests did not run: pytest exited with {exit_code}. See its output above.')
        return list(ElementTree.parse(report.name).iter('testcase'))


def failed_with_the_patch_off(test_name: str, traceback: str) -> bool:
    """Guess whether a test failed where it expects upstream's fault, which would mean that the fault is gone."""
    source_lines = (line for line in traceback.splitlines() if line.startswith('    '))
    failed_statement = next(source_lines, '')
    parameters = test_name.partition('[')[2]
    return bool(_PATCH_IS_OFF.search(failed_statement + parameters))


def failing_patches() -> list[str]:
    """Return one line for each patch whose regression test fails."""
    explanations = {}
    for case in run_regression_tests():
        patch = case.attrib['classname'].rpartition('.test_patch_')[2].replace('_', '-')
        test_name = case.attrib['name']
        for failure in (*case.iter('failure'), *case.iter('error')):
            if failed_with_the_patch_off(test_name, failure.text or ''):
                explanations[patch] = f'may retire: unpatched ms-swift no longer fails in `{test_name}`'
            else:
                explanations[patch] = f'fails `{test_name}`'
    return [f'`{patch}`: {explanation}' for patch, explanation in explanations.items()]


def incompatible_patches() -> list[str]:
    """Return one line for each patch or hook that no longer matches upstream."""
    needed = [patch for patch in PATCHES if patch.versions.match()]  # a patch need not match once its fault is fixed
    hook_sets = [*needed, *ALWAYS, changes.PREPARING, changes.CHECKING]
    return [f'`{hooks.name}`: {status.incompatibility(hooks)}' for hooks in hook_sets if hooks.incompatibilities()]


def main() -> None:
    """Print the report, and exit with 1 if it lists a patch."""
    print(f'## Patches against ms-swift {installed_version("ms-swift")}\n', flush=True)
    findings = incompatible_patches()
    if findings:
        print('These patches no longer match upstream. The regression tests run once all are compatible again.\n')
    else:
        print(installation.caution() or '', end='\n\n', flush=True)
        record(candidates())
        findings = failing_patches()
    for finding in findings:
        print(f'- {finding}')
    if findings:
        sys.exit(1)
    print('Every patch is compatible and is still needed.')


if __name__ == '__main__':
    main()
