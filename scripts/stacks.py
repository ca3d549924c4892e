"""Build each tested stack in an environment of its own, test it, and write the tables of stacks in docs/supported.md.

Usage: python -m scripts.stacks [--jobs N] [NAME ...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from scripts.doc_sections import DOCS, section_lines, table, table_row, write_section
from scripts.locations import regression_test_of
from swift_guard.patches import AREAS
from tests.harness import ROOT
from tests.stacks.definitions import CORE_PATCHES, STACKS, Stack

ENVIRONMENTS = ROOT / '.venv-stacks'
PAGE = DOCS / 'supported.md'
LIBRARIES = ['python', 'ms-swift', 'mcore-bridge', 'megatron-core', 'torch', 'transformers', 'datasets']
TEST_TOOLS = ['pip', 'pytest', 'pytest-xdist', 'torchvision', 'qwen_vl_utils']
RESULTS_HEADER = ['Stack', *LIBRARIES, 'Patches on', 'Tests']
PATCHES_OFF_HEADER = ['Stack', 'Patches that are off']
# This program runs in a stack's environment. It prints the versions, and which patches those versions turn off.
DESCRIBE = """
import json
from swift_guard.patches import PATCHES
from swift_guard.patching import status
from swift_guard.run import record
off = status.off_patches(PATCHES)
unavailable = [name for name, patch_status in off.items() if not patch_status.expected]
print(json.dumps({'versions': record.versions(), 'on': len(PATCHES) - len(off), 'unavailable': unavailable}))
"""


class Outcome(NamedTuple):
    """Whether a stack passed its tests, and its row in each of the page's two tables."""

    passed: bool
    results_row: str
    patches_off_row: str


def uv(*arguments: object) -> str:
    """Run uv and return its output. uv shares the files of equal releases between the environments."""
    pyenv_folders = [str(folder) for folder in Path.home().glob('.pyenv/versions/*/bin')]
    env = {**os.environ, 'PATH': os.pathsep.join([*pyenv_folders, os.environ['PATH']])}
    command = [sys.executable, '-m', 'uv', '--quiet', *map(str, arguments)]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def installed_packages(folder: Path) -> set[str]:
    return set(uv('pip', 'freeze', '--python', folder).splitlines())


def build(stack: Stack, folder: Path) -> None:
    """Install the stack as its users would have it, and then install swift-guard."""
    uv('venv', '--clear', '--python', stack.python, folder)
    install = ['pip', 'install', '--python', folder]
    if stack.pins:
        uv(*install, '--exclude-newer', stack.date, *stack.pins, *TEST_TOOLS)
        before = installed_packages(folder)
        uv(*install, '--editable', ROOT)
        replaced = before - installed_packages(folder)
        if replaced:
            sys.exit(
                f'Installing swift-guard on {stack.name} replaced {", ".join(sorted(replaced))}. '
                'It must keep every installed release, so check the requirements in setup.py.'
            )
    else:
        # A git URL installs the last commit, without any uncommitted change.
        uv(*install, f'swift-guard @ git+{ROOT.as_uri()}')
        uv(*install, 'pytest')
    (folder / 'fixtures').symlink_to(Path(sys.prefix, 'fixtures'))


def regression_tests() -> list[str]:
    """Return the files that test the core fixes, and the fixes for releases that do not work together."""
    files = []
    for area, patches in AREAS.items():
        for patch in patches:
            if patch.name in CORE_PATCHES or area == 'releases':
                files.append(regression_test_of(patch.name))
    return files


def run_tests(stack: Stack, folder: Path) -> tuple[bool, str]:
    """Test a stack. Return whether all tests passed, and pytest's counts."""
    command = [folder / 'bin/python', '-m', 'pytest', '-q', '--tb=short', '-p', 'no:cacheprovider']
    # The package under test is the installed one, so the source root is left off the path.
    command += ['-o', 'pythonpath=.']
    command += ['--basetemp', f'/tmp/swift-guard-{stack.name}']
    command += ['-m', 'stack or not (long or accelerator)', 'tests/stacks']
    if stack.pins:
        command += regression_tests()

    env = dict(os.environ)
    # Stacks that are tested side by side take their ports from different ranges, as pytest's workers do.
    env['PYTEST_XDIST_WORKER'] = f'gw{STACKS.index(stack)}'
    env['PYTEST_XDIST_WORKER_COUNT'] = str(len(STACKS))
    # uv installs no bytecode. With this variable set, every process would compile torch again.
    env.pop('PYTHONDONTWRITEBYTECODE', None)

    log = folder / 'tests.log'
    with log.open('w') as file:
        result = subprocess.run(command, cwd=ROOT, env=env, stdout=file, stderr=subprocess.STDOUT)
    summary = log.read_text().splitlines()[-1]
    counts = re.findall(r'\d+ (?:passed|failed|skipped|errors?)', summary)
    return result.returncode == 0, ', '.join(counts)


def check(stack: Stack) -> Outcome:
    """Build and test one stack."""
    folder = ENVIRONMENTS / stack.name
    build(stack, folder)
    passed, counts = run_tests(stack, folder)
    print(f'{stack.name}: {counts}. The log is {folder / "tests.log"}', flush=True)

    facts = json.loads(subprocess.check_output([folder / 'bin/python', '-c', DESCRIBE]))
    versions = []
    for library in LIBRARIES:
        version = facts['versions'][library] or 'none'
        versions.append(version.partition('+')[0])  # without a build's suffix, such as +cpu
    return Outcome(
        passed=passed,
        results_row=table_row([f'`{stack.name}`', *versions, facts['on'], counts]),
        patches_off_row=table_row([f'`{stack.name}`', ', '.join(facts['unavailable']) or 'None']),
    )


def update_table(page: Path, section: str, header: list[str], new_rows: dict[str, str]) -> None:
    """Rewrite a table that has one row for each stack. A stack that is not in `new_rows` keeps its row."""
    old_rows = section_lines(page.read_text(encoding='utf-8'), section)
    lines = table(header, [])
    for stack in STACKS:
        if stack.name in new_rows:
            lines.append(new_rows[stack.name])
        else:
            lines += [row for row in old_rows if row.startswith(f'| `{stack.name}` |')]
    write_section(page, section, lines)


def main() -> None:
    """Test the chosen stacks, update their rows, and fail if a test has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', metavar='NAME', help='the stacks to test. The default is all of them')
    parser.add_argument('--jobs', type=int, default=2, help='how many stacks are tested side by side')
    options = parser.parse_args()

    by_name = {stack.name: stack for stack in STACKS}
    unknown = set(options.names) - by_name.keys()
    if unknown:
        parser.error(f'There is no stack {min(unknown)}. Choose from: {", ".join(by_name)}.')
    names = options.names or list(by_name)
    chosen = [by_name[name] for name in names]
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = dict(zip(names, pool.map(check, chosen), strict=True))

    results = {name: outcome.results_row for name, outcome in outcomes.items()}
    update_table(PAGE, 'stacks', RESULTS_HEADER, results)
    patches_off = {name: outcome.patches_off_row for name, outcome in outcomes.items()}
    update_table(PAGE, 'patches-off', PATCHES_OFF_HEADER, patches_off)

    failed = [name for name, outcome in outcomes.items() if not outcome.passed]
    if failed:
        sys.exit(f'Tests failed on {", ".join(failed)}. See tests.log in the folder of each under {ENVIRONMENTS}.')


if __name__ == '__main__':
    main()
