"""How much swift_guard.pth adds to the start of an unrelated Python program."""

import shutil
import subprocess
import tempfile
import time
import venv
from pathlib import Path

PTH = Path(__file__).parents[1] / 'swift/swift_guard.pth'
RUNS = 200


def start_time(environment: Path) -> float:
    start = time.perf_counter()
    subprocess.run([environment / 'bin/python', '-c', 'pass'], check=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain, guarded = Path(folder, 'plain'), Path(folder, 'guarded')
        for environment in (plain, guarded):
            venv.create(environment, symlinks=True)
        shutil.copy(PTH, next(guarded.glob('lib/*/site-packages')))
        pairs = [(start_time(plain), start_time(guarded)) for _ in range(RUNS)]
    before, after = (1000 * min(times) for times in zip(*pairs, strict=True))
    print(f'Fastest of {RUNS} starts: {before:.2f} ms without, {after:.2f} ms with: {after - before:+.2f} ms')


if __name__ == '__main__':
    main()
