"""The smaller costs that are removed by default, each with its patch off and on."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scripts.bench.measuring import MIB, body, megatron, save_random_model
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import without

MASK_ROWS, MASK_LENGTH = 4, 8192


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time_the_offloaded_adam() -> Callable[[], float]:
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    step, times = HybridDeviceOptimizer.step, []
    HybridDeviceOptimizer.step = lambda self: times.append(_seconds(partial(step, self)))
    return lambda: statistics.median(times[1:])


def _after_the_steps(measure: Callable[[Any], float]) -> Callable[[], float]:
    from swift.megatron.trainers.base import BaseMegatronTrainer

    gc.unfreeze()  # as in a real rank, which is not forked from a prepared process
    finalize, times = BaseMegatronTrainer.finalize_training, []
    BaseMegatronTrainer.finalize_training = lambda self: [times.extend(measure(self) for _ in range(3)), finalize(self)]
    return lambda: statistics.median(times)


def _collect(_: Any) -> float:
    return _seconds(gc.collect)


def _collate(trainer: Any) -> float:
    lengths = [MASK_LENGTH - 1000 * row for row in range(MASK_ROWS)]
    return _seconds(partial(trainer.data_collator, [{'input_ids': [1] * n, 'labels': [1] * n} for n in lengths]))


def compare(folder: Path) -> None:
    model = in_process(save_random_model, folder / 'model', body(1024, 8))
    flags = {**model, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(8))}
    flags.update(micro_batch_size=1, global_batch_size=1, padding_free=False, optimizer_cpu_offload=True, train_iters=8)
    parameters = (model['model'] / 'model.safetensors').stat().st_size / 2 / MIB
    print('Seconds with the patch off and on')
    for patch, what, setup in (
        ('offload-threads', f'an offloaded step of {parameters:.0f}M parameters', _time_the_offloaded_adam),
        ('gc-freeze', 'a full garbage collection', partial(_after_the_steps, _collect)),
        ('mask-on-device', f'collating {MASK_ROWS} rows of {MASK_LENGTH:,}', partial(_after_the_steps, _collate)),
    ):
        off, on = (megatron(flags, folder, env, setup) for env in (without(patch), {}))
        print(f'  {patch:17}{what:40}{off:8.3f}{on:8.3f}')
