"""Measure the time and the memory of `swift-guard plan` and `swift-guard rehearse` on the example jobs."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

from scripts.bench.measuring import Flags
from tests.harness import ROOT, datasets, real_sizes
from tests.harness.nodes import Nodes
from tests.harness.training import argv
from tests.preflight.test_mode import EXAMPLES

SECTIONS = ('plan', 'rehearse')
SECONDS_BETWEEN_READINGS = 10


def memory_with_children(pid: int) -> int:
    """Return the bytes that a process and all its descendants use, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):  # any of the processes may end at any time
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def wait_for_peak_memory(launcher: subprocess.Popen) -> int:
    """Wait until the launcher ends, and return the highest memory reading in bytes."""
    peak = 0
    while launcher.poll() is None:
        peak = max(peak, memory_with_children(launcher.pid))
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(SECONDS_BETWEEN_READINGS)
    return peak


def measure(mode: str, script: str, model: Flags, dataset: Path) -> None:
    """Run an example script under SWIFT_GUARD_MODE, and print its time, its memory and its output."""
    command = ['bash', ROOT / 'examples' / script, *argv({**model, 'model': None})]  # the script reads $MODEL
    env = {'MODEL': model['model'], 'DATASET': dataset, 'SWIFT_GUARD_MODE': mode, 'MASTER_ADDR': 'node0'}
    start = time.monotonic()
    nodes = Nodes(command, ranks=8, env=env)
    peak = wait_for_peak_memory(nodes.launchers[0])
    print(f'== {mode} {script}: {time.monotonic() - start:.0f} s, {peak / 1e9:.1f} GB')
    print(nodes.wait().succeeded().output, flush=True)


def run(folder: Path, section: str | None = None) -> None:
    """Check each example job with the named command, or with both commands."""
    modes = [section] if section else SECTIONS
    for script, (model_name, make_rows) in EXAMPLES.items():
        model = real_sizes.build(model_name, folder / model_name)
        dataset = datasets.write_jsonl(folder / f'{script}.jsonl', make_rows(300))
        for mode in modes:
            measure(mode, script, model, dataset)
