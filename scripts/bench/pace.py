"""Measure what throughput logging, the search for slow ranks and the timeline cost, and time a large report."""

import subprocess
import sys
import time
from pathlib import Path

from scripts.bench.measuring import run_in_turns, tiny_job
from tests.harness import simulated_run
from tests.harness.training import without

MICRO_BATCHES = 4
STEPS = 200
LARGE_RUN_STEPS = 100_000
LARGE_RUN_RANKS = 1024


def time_logged_steps(folder: Path) -> None:
    """Print what the patches add to a step that is logged."""
    flags = {**tiny_job(folder), 'micro_batch_size': 1, 'global_batch_size': 2 * MICRO_BATCHES, 'train_iters': STEPS}
    contenders = {
        'off': (flags, without('throughput')),  # slow-ranks and timeline need it, so they are off too
        'on': (flags, {}),
        'skipping': (flags, {'SWIFT_GUARD_SKIP_NON_FINITE': '1'}),
    }
    results = run_in_turns(contenders, folder, skip=5)
    print(f'A logged step of {MICRO_BATCHES} micro-batches on two ranks takes {1e3 * results["off"].seconds:.1f} ms')
    descriptions = {'on': 'throughput, slow ranks and timeline', 'skipping': 'with SWIFT_GUARD_SKIP_NON_FINITE too'}
    for name, description in descriptions.items():
        added = results[name].seconds - results['off'].seconds
        print(f'  {description:40}{1e3 * added:+5.1f} ms, {added:.2%} of a step of 1 s')


def time_large_report(folder: Path) -> None:
    """Print how long `swift-guard report --html` takes on a large simulated run, and the size of its page."""
    output_dir = simulated_run.write(folder / 'large', LARGE_RUN_STEPS, LARGE_RUN_RANKS)
    page = folder / 'page.html'
    command = [Path(sys.executable).with_name('swift-guard'), 'report', '--html', page, output_dir]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    megabytes = page.stat().st_size / 1e6
    print(f'The report of {LARGE_RUN_RANKS:,} ranks and {LARGE_RUN_STEPS:,} steps: {seconds:.1f} s, {megabytes:.2f} MB')


def run(folder: Path) -> None:
    time_logged_steps(folder)
    time_large_report(folder)
