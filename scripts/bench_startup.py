"""How much swift-guard adds to the start of an unrelated Python program, and to `import swift`."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

PTH = Path(__file__).parents[1] / 'swift/swift_guard.pth'
RUNS = 200
IMPORTS = 4
WITHOUT_US = 'import sys; sys.meta_path[:] = [f for f in sys.meta_path if "SwiftGuard" not in type(f).__name__]'


def start_time(environment: Path) -> float:
    start = time.perf_counter()
    subprocess.run([environment / 'bin/python', '-c', 'pass'], check=True)
    return time.perf_counter() - start


def cpu_seconds(program: str) -> float:
    env = {**os.environ, 'SWIFT_GUARD_PROFILE': 'core'}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, '-c', program], env=env, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare_imports(statement: str) -> None:
    pairs = [(cpu_seconds(f'{WITHOUT_US}; {statement}'), cpu_seconds(statement)) for _ in range(IMPORTS)]
    without, with_us = (min(times) for times in zip(*pairs, strict=True))
    print(f'`{statement}`: {without:.2f} CPU-seconds without, {with_us:.2f} with: {with_us / without:.2f} times')


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, guarded = Path(folder, 'plain'), Path(folder, 'guarded')
        for environment in (plain, guarded):
            venv.create(environment, symlinks=True)
        shutil.copy(PTH, next(guarded.glob('lib/*/site-packages')))
        pairs = [(start_time(plain), start_time(guarded)) for _ in range(RUNS)]
    before, after = (1000 * min(times) for times in zip(*pairs, strict=True))
    print(f'Fastest of {RUNS} starts: {before:.2f} ms without, {after:.2f} ms with: {after - before:+.2f} ms')
    compare_imports('import swift')
    compare_imports('from swift.arguments import SftArguments')


if __name__ == '__main__':
    main()
