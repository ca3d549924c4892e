"""Measure how much longer a save blocks training with checksums. In one job, every second save gets none."""

import math
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

from swift_guard.checkpoints import checksums
from swift_guard.run import completion
from tests.harness import datasets, tiny_models
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, RESUMABLE, train, without

WARM_UP_SAVES = 3  # the first saves are not timed: they warm up, and have no old checkpoint to delete
TIMED_SAVES = 24
SIZES = {'hidden_size': 768, 'intermediate_size': 3072, 'num_hidden_layers': 4}


class Save(NamedTuple):
    has_checksums: bool
    blocked_seconds: float  # for which training stood still
    background_seconds: float  # after that, until the checksums were written
    bytes_read: int  # by the rank, after the save


def time_saves() -> Callable[[], list[Save]]:
    """Set up a job to time each save, and to compute checksums only at odd steps."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    save_checkpoint = BaseMegatronTrainer.save_checkpoint
    saves = []

    def timed_save(trainer: Any) -> None:
        os.sync()  # so that this save does not wait for the previous save's writes
        has_checksums = trainer.state.iteration % 2 == 1
        with mock.patch.dict(os.environ, {} if has_checksums else without('checkpoint-checksums')):
            start = time.perf_counter()
            save_checkpoint(trainer)
            saved = time.perf_counter()
        read_before = psutil.Process().io_counters().read_chars
        checksums.wait(math.inf)
        bytes_read = psutil.Process().io_counters().read_chars - read_before
        saves.append(Save(has_checksums, saved - start, time.perf_counter() - saved, bytes_read))

    BaseMegatronTrainer.save_checkpoint = timed_save
    return lambda: saves


def run(folder: Path) -> None:
    """Print the median time of a save without and with checksums."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    in_process(tiny_models.build, 'qwen3', folder / 'model', 0, SIZES)
    steps = WARM_UP_SAVES + TIMED_SAVES  # an odd number, so the last checkpoint has checksums
    flags = {
        **EXACT,
        **RESUMABLE,
        'model': folder / 'model',
        'model_type': 'qwen3',
        'template': 'chatml',
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(64)),
        'train_iters': steps,
        'save_steps': 1,
        'save_total_limit': 2,
        'global_batch_size': 2,
    }
    training = train(flags, folder / 'out', time_saves, timeout=1800)
    saves = training.job.succeeded().results[0][WARM_UP_SAVES:]

    marker = completion.marker(training.checkpoint(steps)) or {}
    if marker[checksums.KEY].keys() != marker['sizes'].keys():
        raise SystemExit('The last checkpoint lacks checksums, so the times mean nothing. Check that the patch is on.')
    megabytes = sum(marker['sizes'].values()) / 1e6
    off = statistics.median(save.blocked_seconds for save in saves if not save.has_checksums)
    on = statistics.median(save.blocked_seconds for save in saves if save.has_checksums)
    later = statistics.median(save.background_seconds for save in saves if save.has_checksums)
    read_back = statistics.median(save.bytes_read for save in saves if save.has_checksums)
    print(f'A save of {megabytes:.0f} MB blocks for {off:.3f} s without checksums')
    print(f'and {on:.3f} s with them: {on / off - 1:+.1%}. The checksums are on the disk {later:.2f} s later.')
    print(f'To get them, {read_back / 1e6:.1f} MB were read back.')
