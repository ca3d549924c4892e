"""Measure what swift-guard adds to the start of an unrelated Python program, and to `import swift`."""

import os
import resource
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

from tests.harness import ROOT

STARTS = 200
IMPORTS = 4
# Removes the import finder that swift_guard.pth has installed.
REMOVE_SWIFT_GUARD = 'import sys; sys.meta_path[:] = [f for f in sys.meta_path if "SwiftGuard" not in type(f).__name__]'


def start_milliseconds(environment: Path) -> float:
    """Return the time that this environment's Python takes to run an empty program."""
    start = time.perf_counter()
    subprocess.run([environment / 'bin/python', '-c', 'pass'], check=True)
    return 1e3 * (time.perf_counter() - start)


def compare_starts(folder: Path) -> None:
    """Print the fastest start of Python in two empty environments, of which one has swift_guard.pth."""
    plain = folder / 'plain'
    guarded = folder / 'guarded'
    venv.create(plain, symlinks=True)
    venv.create(guarded, symlinks=True)
    shutil.copy(ROOT / 'swift/swift_guard.pth', next(guarded.glob('lib/*/site-packages')))
    times_off = []
    times_on = []
    for _ in range(STARTS):
        times_off.append(start_milliseconds(plain))
        times_on.append(start_milliseconds(guarded))
    off = min(times_off)
    on = min(times_on)
    print(f'Fastest of {STARTS} starts: {off:.2f} ms without swift-guard, {on:.2f} ms with it: {on - off:+.2f} ms')


def cpu_seconds_of(program: str) -> float:
    """Return the CPU time of a Python program under the `core` profile."""
    env = {**os.environ, 'SWIFT_GUARD_PROFILE': 'core'}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, '-c', program], env=env, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_imports(statement: str) -> None:
    """Print the lowest CPU time of an import statement, without and with swift-guard."""
    times_off = []
    times_on = []
    for _ in range(IMPORTS):
        times_off.append(cpu_seconds_of(f'{REMOVE_SWIFT_GUARD}; {statement}'))
        times_on.append(cpu_seconds_of(statement))
    off = min(times_off)
    on = min(times_on)
    print(f'`{statement}`: {off:.2f} CPU-seconds without swift-guard, {on:.2f} with it: {on / off:.2f} times as long')


def run(folder: Path) -> None:
    compare_starts(folder)
    compare_imports('import swift')
    compare_imports('from swift.arguments import SftArguments')
