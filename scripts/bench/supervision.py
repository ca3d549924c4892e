"""Measure what watching a rank costs: the same tiny job runs without and with the watchdog, in turns."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scripts.bench.measuring import Flags, tiny_job
from tests.harness.probes import count_as_upstream
from tests.harness.training import train, without

ROUNDS = 5
RANKS = 2
MICRO_BATCHES = 4  # per rank and step
IDLE_SECONDS = 5
OFF = without('watchdog', 'preemption', 'nan-origin')


class Cost(NamedTuple):
    step_seconds: float  # the median
    background_load: float  # the share of one core that the rank and its children use while the rank sleeps


def cpu_seconds_with_children() -> float:
    """Return the CPU time of this process and of its running children."""
    seconds = time.process_time()
    for child in psutil.Process().children():
        times = child.cpu_times()
        seconds += times.user + times.system
    return seconds


def measure_background_load() -> float:
    before = cpu_seconds_with_children()
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds_with_children() - before) / IDLE_SECONDS


def time_steps() -> Callable[[], Cost]:
    """Set up a job to time each step, and to measure the background load before the second step."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    run_train_step = BaseMegatronTrainer.run_train_step
    step_seconds = []
    background_loads = []

    def timed_step(trainer: Any, *iterators: Any) -> bool:
        if trainer.state.iteration == 1:
            background_loads.append(measure_background_load())
        start = time.perf_counter()
        result = run_train_step(trainer, *iterators)
        step_seconds.append(time.perf_counter() - start)
        return result

    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = timed_step
    return lambda: Cost(statistics.median(step_seconds), background_loads[0])


def run_timed(flags: Flags, folder: Path, env: dict[str, str], ranks: int = 1) -> Cost:
    """Train the job, and return the cost on rank 0."""
    return train(flags, folder / 'out', time_steps, ranks=ranks, env=env).job.succeeded().results[0]


def run(folder: Path) -> None:
    """Print what supervision adds to a step, and what it uses in the background."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    flags = tiny_job(folder)
    flags['global_batch_size'] = RANKS * MICRO_BATCHES * flags['micro_batch_size']
    added_seconds = []
    added_loads = []
    for _ in range(ROUNDS):
        off = run_timed(flags, folder, OFF, RANKS)
        on = run_timed(flags, folder, {}, RANKS)
        added_seconds.append(on.step_seconds - off.step_seconds)
        added_loads.append(on.background_load - off.background_load)
    seconds = statistics.median(added_seconds)
    load = statistics.median(added_loads)
    print(
        f'Added to a step of {MICRO_BATCHES} micro-batches: {1e3 * seconds:.1f} ms, or {seconds:.1%} of a step of 1 s'
    )
    print(f'In the background, the watchdog and its thread use {load:.2%} of a core')
