"""What the logged figures, the search for slow ranks and the timeline cost, and the report of a large run."""

import subprocess
import sys
import time
from pathlib import Path

from scripts.bench.balance import race
from scripts.bench_supervision import tiny_job
from tests.harness import simulated_run
from tests.harness.training import without

MICRO_BATCHES, STEPS, LARGE_STEPS, LARGE_RANKS = 4, 200, 100_000, 1024


def measure(folder: Path) -> None:
    flags = {**tiny_job(folder), 'micro_batch_size': 1, 'global_batch_size': 2 * MICRO_BATCHES, 'train_iters': STEPS}
    skipping = {'SWIFT_GUARD_SKIP_NON_FINITE': '1'}
    found = race({'off': (flags, without('throughput')), 'on': (flags, {}), 'skipping': (flags, skipping)}, folder, 5)
    print(f'A logged step of {MICRO_BATCHES} micro-batches on two ranks takes {1e3 * found["off"][0]:.1f} ms')
    for name, words in (
        ('on', 'figures, slow ranks and timeline'),
        ('skipping', 'with SWIFT_GUARD_SKIP_NON_FINITE too'),
    ):
        added = found[name][0] - found['off'][0]
        print(f'  {words:40}{1e3 * added:+5.1f} ms, {added:.2%} of a step of 1 s')
    run, page = simulated_run.write(folder / 'large', LARGE_STEPS, LARGE_RANKS), folder / 'page.html'
    start, command = time.perf_counter(), Path(sys.executable).with_name('swift-guard')
    subprocess.run([command, 'report', '--html', page, run], check=True, stdout=subprocess.DEVNULL)
    seconds, size = time.perf_counter() - start, page.stat().st_size / 1e6
    print(f'The report of {LARGE_RANKS:,} ranks and {LARGE_STEPS:,} steps: {seconds:.1f} s, {size:.2f} MB')
