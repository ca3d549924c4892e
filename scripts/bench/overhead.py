"""Measure what all default patches together cost: the same tiny job runs without and with them, in turns."""

import statistics
import time
from pathlib import Path

from scripts.bench.measuring import Flags, on_gpu, tiny_job
from scripts.bench.supervision import MICRO_BATCHES, run_timed
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV
from tests.harness.training import ON_GPU, argv, without

ROUNDS = 3
# A plugin that creates the file $STARTED in the first step, and ends the job there.
EXIT_IN_THE_FIRST_STEP = """
import os
from swift.megatron.trainers.base import BaseMegatronTrainer

def note_and_exit(*args):
    open(os.environ['STARTED'], 'w').close()
    os._exit(0)

BaseMegatronTrainer.train_step = note_and_exit
"""


def seconds_to_first_step(flags: Flags, folder: Path, env: dict[str, str]) -> float:
    """Return the time from the `megatron` command to the first step, through the launcher and torchrun."""
    plugin = folder / 'plugin.py'
    plugin.write_text(EXIT_IN_THE_FIRST_STEP)
    started = folder / 'started'
    started.unlink(missing_ok=True)
    command = ['megatron', 'sft', *argv({**flags, 'external_plugins': plugin, 'output_dir': folder / 'out'})]
    start = time.time()
    Nodes(command, env={**env, 'STARTED': started}).wait()
    return started.stat().st_mtime - start


def print_added(name: str, rounds: list[tuple[float, float]], unit: str) -> None:
    """Print the median cost. Each round is a time without the patches and a time with them."""
    added = statistics.median(on - off for off, on in rounds)
    unpatched = statistics.median(off for off, _ in rounds)
    print(f'  {name:16}{added:+6.1f} {unit} on {unpatched:.1f} {unit}')


def run(folder: Path) -> None:
    """Print what the patches add to start-up, to a step, and in the background."""
    flags = {**tiny_job(folder), 'global_batch_size': 2 * MICRO_BATCHES}
    device = ON_GPU if on_gpu() else CPU_ENV
    env_off = {**device, **without('all')}
    env_on = {**device, **without('attention-probe')}

    startup_seconds = []
    step_milliseconds = []
    background_load = []
    for _ in range(ROUNDS):
        startup_off = seconds_to_first_step(flags, folder, env_off)
        startup_on = seconds_to_first_step(flags, folder, env_on)
        startup_seconds.append((startup_off, startup_on))
        off = run_timed(flags, folder, env_off)
        on = run_timed(flags, folder, env_on)
        step_milliseconds.append((1e3 * off.step_seconds, 1e3 * on.step_seconds))
        background_load.append(on.background_load - off.background_load)

    print('All default patches except attention-probe, against unpatched ms-swift')
    print_added('start-up', startup_seconds, 's')
    print_added(f'{MICRO_BATCHES} micro-batches', step_milliseconds, 'ms')
    print(f'  in the background, the watchdog and its thread use {statistics.median(background_load):.1%} of a core')
