"""Time three smaller costs that swift-guard removes by default, each with its patch off and on."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scripts.bench.measuring import MIB, layer_sizes, run_megatron, save_random_model
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import without

MASK_ROWS = 4
MASK_LENGTH = 8192  # tokens in the longest row
REPEATS = 3


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_offloaded_adam() -> Callable[[], float]:
    """Set up a job to report the median time of the offloaded optimizer's steps, without the first step."""
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    step = HybridDeviceOptimizer.step
    seconds = []

    def timed_step(optimizer: Any) -> None:
        seconds.append(seconds_of(partial(step, optimizer)))

    HybridDeviceOptimizer.step = timed_step
    return lambda: statistics.median(seconds[1:])


def measure_after_training(measure: Callable[[Any], float]) -> Callable[[], float]:
    """Set up a job to report the median of `measure(trainer)`, which is called after the last step."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    gc.unfreeze()  # the harness forks its ranks from a process that froze its objects, and a real rank has none frozen
    finalize_training = BaseMegatronTrainer.finalize_training
    seconds = []

    def measure_and_finalize(trainer: Any) -> None:
        for _ in range(REPEATS):
            seconds.append(measure(trainer))
        finalize_training(trainer)

    BaseMegatronTrainer.finalize_training = measure_and_finalize
    return lambda: statistics.median(seconds)


def time_garbage_collection(trainer: Any) -> float:
    return seconds_of(gc.collect)


def time_collator(trainer: Any) -> float:
    lengths = [MASK_LENGTH - 1000 * row for row in range(MASK_ROWS)]
    rows = [{'input_ids': [1] * length, 'labels': [1] * length} for length in lengths]
    return seconds_of(partial(trainer.data_collator, rows))


def run(folder: Path) -> None:
    """Print one line for each patch."""
    model = in_process(save_random_model, folder / 'model', layer_sizes(1024, 8))
    flags = {
        **model,
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(8)),
        'micro_batch_size': 1,
        'global_batch_size': 1,
        'padding_free': False,
        'optimizer_cpu_offload': True,
        'train_iters': 8,
    }
    millions = (model['model'] / 'model.safetensors').stat().st_size / 2 / MIB  # bf16 takes 2 bytes per parameter

    def compare(patch: str, description: str, setup: Callable[[], object]) -> None:
        off = run_megatron(flags, folder, without(patch), setup)
        on = run_megatron(flags, folder, {}, setup)
        print(f'  {patch:17}{description:40}{off:8.3f}{on:8.3f}')

    print('Seconds with the patch off and on')
    compare('offload-threads', f'an offloaded step of {millions:.0f}M parameters', time_offloaded_adam)
    compare('gc-freeze', 'a full garbage collection', partial(measure_after_training, time_garbage_collection))
    compare(
        'mask-on-device',
        f'collating {MASK_ROWS} rows of {MASK_LENGTH:,} tokens',
        partial(measure_after_training, time_collator),
    )
