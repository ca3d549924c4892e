"""What all patches together cost, with both options off: the same tiny job with and without them, in turns."""

import statistics
import time
from pathlib import Path

from scripts.bench.measuring import on_gpu
from scripts.bench_supervision import MICRO_BATCHES, time_steps, tiny_job
from tests.harness.nodes import Nodes
from tests.harness.ranks import CPU_ENV
from tests.harness.training import ON_GPU, argv, train, without

ROUNDS = 3
ON, OFF = without('attention-probe'), without('all')
_NOTE_THE_FIRST_STEP = """
import os
from swift.megatron.trainers.base import BaseMegatronTrainer as Trainer
Trainer.train_step = lambda *_: (open(os.environ['STARTED'], 'w').close(), os._exit(0))
"""


def _seconds_to_the_first_step(flags: dict[str, object], folder: Path, env: dict[str, str]) -> float:
    """Through the launcher and torchrun."""
    (plugin := folder / 'plugin.py').write_text(_NOTE_THE_FIRST_STEP)
    (started := folder / 'started').unlink(missing_ok=True)
    command = ['megatron', 'sft', *argv({**flags, 'external_plugins': plugin, 'output_dir': folder / 'out'})]
    start = time.time()
    Nodes(command, env={**env, 'STARTED': started}).wait()
    return started.stat().st_mtime - start


def patches(folder: Path) -> None:
    flags, device = {**tiny_job(folder), 'global_batch_size': 2 * MICRO_BATCHES}, ON_GPU if on_gpu() else CPU_ENV
    starts, steps, beside = [], [], []
    for _ in range(ROUNDS):
        off, on = (_seconds_to_the_first_step(flags, folder, {**device, **env}) for env in (OFF, ON))
        starts.append((on - off, off))
        runs = (train(flags, folder / 'out', time_steps, env={**device, **env}) for env in (OFF, ON))
        off, on = (run.job.succeeded().results[0] for run in runs)
        steps.append((on[0] - off[0], off[0]))
        beside.append(on[1] - off[1])
    print('All patches against none, both options off')
    for name, pairs, scale, unit in (
        ('start-up', starts, 1, 's'),
        (f'{MICRO_BATCHES} micro-batches', steps, 1e3, 'ms'),
    ):
        added, base = (scale * statistics.median(column) for column in zip(*pairs, strict=True))
        print(f'  {name:16}{added:+6.1f} {unit} on {base:.1f} {unit}')
    print(f'  beside the rank, the watchdog and its thread use {statistics.median(beside):.1%} of a core')
