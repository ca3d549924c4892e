"""What watching a rank costs: the same tiny job with and without it, in turns. Needs the test harness."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tests.harness import datasets, tiny_models
from tests.harness.probes import count_as_upstream
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without

ROUNDS, STEPS, MICRO_BATCHES, IDLE_SECONDS = 5, 60, 4, 5
OFF = without('watchdog', 'preemption', 'nan-origin')


def family_cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def time_steps() -> Callable[[], tuple[float, float]]:
    """(seconds a step, CPU seconds that the watchers use in a second)"""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    step, times, background = BaseMegatronTrainer.run_train_step, [], []

    def timed(trainer: Any, *iterators: Any) -> bool:
        if trainer.state.iteration == 1:
            before = family_cpu_seconds()
            time.sleep(IDLE_SECONDS)
            background.append((family_cpu_seconds() - before) / IDLE_SECONDS)
        start = time.perf_counter()
        more = step(trainer, *iterators)
        times.append(time.perf_counter() - start)
        return more

    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = timed
    return lambda: (statistics.median(times), background[0])


def tiny_job(folder: Path) -> dict[str, Any]:
    in_process(tiny_models.build, 'qwen3', folder / 'model')
    flags = {**EXACT, 'model': folder / 'model', 'model_type': 'qwen3', 'template': 'chatml', 'train_iters': STEPS}
    return {**flags, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(64))}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(HF_HUB_OFFLINE='1', MODELSCOPE_CACHE=name, HF_DATASETS_CACHE=name)
        flags = {**tiny_job(folder), 'global_batch_size': 2 * 2 * MICRO_BATCHES}
        rounds = [
            [train(flags, folder / 'out', time_steps, ranks=2, env=env).job.succeeded().results[0] for env in (OFF, {})]
            for _ in range(ROUNDS)
        ]
    in_step, beside = (statistics.median(on[index] - off[index] for off, on in rounds) for index in (0, 1))
    print(f'Added to a step of {MICRO_BATCHES} micro-batches: {1000 * in_step:.1f} ms, or {100 * in_step:.1f}% of 1 s')
    print(f'Used beside it by the watchdog and its thread: {1000 * beside:.1f} ms of CPU a second')


if __name__ == '__main__':
    main()
