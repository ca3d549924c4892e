"""What checksums add to the time for which a save blocks training: one job, in which every other save gets none."""

import contextlib
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_guard.checkpoints import checksums
from swift_guard.patching.temporary import swapped
from swift_guard.run import completion
from tests.harness import datasets, tiny_models
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, RESUMABLE, train

PAIRS = 12
SIZES = {'hidden_size': 768, 'intermediate_size': 3072, 'num_hidden_layers': 4}


def build_model(folder: Path) -> None:
    tiny_models.TEXT_MODELS['qwen3'].update(SIZES)
    tiny_models.build('qwen3', folder)


def time_saves() -> Callable[[], list[tuple[float, float]]]:
    """For each save, the seconds that it blocked and the seconds until its checksums were done."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    save, times = BaseMegatronTrainer.save_checkpoint, []

    def timed(trainer: Any) -> None:
        os.sync()  # so that no save pays for the one before
        with contextlib.nullcontext() if trainer.state.iteration % 2 else swapped(checksums, start=lambda _: None):
            start = time.perf_counter()
            save(trainer)
            saved = time.perf_counter()
        checksums.wait(math.inf)
        times.append((saved - start, time.perf_counter() - saved))

    BaseMegatronTrainer.save_checkpoint = timed
    return lambda: times


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), 2 * PAIRS + 3
        os.environ.update(HF_HUB_OFFLINE='1', MODELSCOPE_CACHE=name, HF_DATASETS_CACHE=name)
        in_process(build_model, folder / 'model')
        flags = {**EXACT, **RESUMABLE, 'model': folder / 'model', 'model_type': 'qwen3', 'template': 'chatml'}
        flags.update(train_iters=steps, save_steps=1, save_total_limit=2, global_batch_size=2)
        flags['dataset'] = datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(64))
        run = train(flags, folder / 'out', time_saves, timeout=1800)
        times = run.job.succeeded().results[0][3:]  # the first saves warm up, and have nothing to rotate
        marker = completion.marker(run.checkpoint(steps)) or {}
    if marker[checksums.KEY].keys() != marker['sizes'].keys():
        raise SystemExit('The last checkpoint lacks checksums, so this has measured nothing.')
    off, on = (statistics.median(blocked for blocked, _ in times[first::2]) for first in (0, 1))
    beside = statistics.median(later for _, later in times[1::2])
    print(f'A save of {sum(marker["sizes"].values()) / 1e6:.0f} MB blocks for {off:.3f} s without checksums')
    print(f'and {on:.3f} s with them: {100 * (on / off - 1):+.1f}%. They are on the disk {beside:.2f} s later.')


if __name__ == '__main__':
    main()
