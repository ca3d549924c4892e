"""Measure how long a save of a MoE stops training, in unpatched ms-swift and with swift-guard.

Both jobs run at once on CPU ranks, and save in turns, so a slow minute affects them alike. They save safetensors
without the optimizer, as most of upstream's examples do.

- `default`: no further flag, on this machine's own disk.
- `async`: `--async_save true`, on a FUSE file system that accepts 100 MB per second. This needs root and libfuse.

The experts are frozen, so that both jobs fit in memory. A save treats them as it treats trained ones. Each turn lasts
until the background work has ended, as if the saves were far apart. The pause is the time inside `save_checkpoint`.
"""

import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.measuring import Flags, Turns
from swift_guard.checkpoints import checksums
from swift_guard.run import completion
from tests.harness import ROOT, datasets, network_fs, tiny_models
from tests.harness.probes import count_as_upstream
from tests.harness.ranks import Job, in_process
from tests.harness.tensors import weight_file_hashes
from tests.harness.training import BF16, EXACT, as_unpatched, megatron_main, patches_on
from tests.harness.waiting import wait_until

SECTIONS = ('default', 'async')
EXPERT_RANKS = 4
# The first save also builds transformers' model on the meta device. The median leaves that slower save out.
SAVES = {'default': 7, 'async': 3}
# In bf16, each of the 4 layers has 252 MB of experts.
SIZES = {'hidden_size': 512, 'moe_intermediate_size': 1280, 'num_experts': 64, 'initializer_range': 0.02}


class Save(NamedTuple):
    pause: float  # the seconds for which training stood still
    total: float  # the seconds until the background work had ended too


def build_model(folder: Path, sizes: dict[str, Any]) -> None:
    """Save a Qwen3.5-MoE with these sizes and random bf16 weights."""
    import torch
    import transformers

    tiny_models.build('qwen3_5_moe', folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.update(sizes)
    config.text_config.full_attention_interval = 2  # transformers consumes this key, and mcore-bridge reads it
    config.vision_config.out_hidden_size = sizes['hidden_size']
    with torch.device('meta'):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    # Drawing every value would take longer than the saves. A prime length keeps the experts different.
    noise = 0.02 * torch.randn(1_000_003, dtype=torch.bfloat16)
    weights = {}
    for name, weight in model.state_dict().items():
        repeats = math.ceil(weight.numel() / len(noise))
        weights[name] = noise.repeat(repeats)[: weight.numel()].view(weight.shape)
    model.load_state_dict(weights, assign=True)
    model.save_pretrained(folder)


def save_in_turns(turns: Turns) -> Callable[[], list[Save]]:
    """Set up a job to time its saves. The job's first turn is its start-up, and each further turn is a step."""
    import torch.distributed as dist
    from swift.megatron.trainers.base import BaseMegatronTrainer

    save_checkpoint = BaseMegatronTrainer.save_checkpoint
    run_train_step = BaseMegatronTrainer.run_train_step
    pauses: list[tuple[float, float]] = []
    saves: list[Save] = []

    def timed_save(trainer: Any) -> None:
        os.sync()  # so that this save does not wait for the previous save's writes
        dist.barrier()
        start = time.perf_counter()
        save_checkpoint(trainer)
        dist.barrier()
        pauses.append((start, time.perf_counter()))

    def step_in_turn(trainer: Any, *args: Any) -> Any:
        if not saves:
            turns.after_step(1)
        result = run_train_step(trainer, *args)
        if dist.get_rank() == 0 and 'checkpoint-checksums' in patches_on():
            wait_for_checksums(Path(trainer.state.last_model_checkpoint))
        dist.barrier()
        start, resumed = pauses[-1]
        saves.append(Save(resumed - start, time.perf_counter() - start))
        turns.after_step(1 + len(saves))
        return result

    count_as_upstream(__file__)
    BaseMegatronTrainer.save_checkpoint = timed_save
    BaseMegatronTrainer.run_train_step = step_in_turn
    return lambda: saves


def wait_for_checksums(checkpoint: Path) -> None:
    """Wait until a checkpoint is complete and has its checksums, which are the last of its background work."""
    wait_until(lambda: checksums.KEY in (completion.marker(checkpoint) or {}), 300)
    checksums.wait(math.inf)


def compare(flags: Flags, folder: Path, disk: Path, steps: int) -> None:
    """Run both jobs with their output on `disk`, check that they save the same bytes, and print their medians."""
    folder.mkdir()
    # The first job waits after its last save too, so that its exit does not slow the second job's last save.
    contenders = {
        'unpatched': (as_unpatched(), Turns(folder, 0, 2, steps + 2)),
        'swift-guard': ({}, Turns(folder, 1, 2, steps + 1)),
    }
    jobs = {}
    saves = {}
    try:
        for name, (env, turns) in contenders.items():
            own_flags = {**flags, 'train_iters': steps, 'output_dir': disk / name}
            jobs[name] = Job(megatron_main, own_flags, partial(save_in_turns, turns), env=env, ranks=EXPERT_RANKS)
        for name, job in jobs.items():
            saves[name] = job.wait(timeout=900).succeeded().results[0]
    finally:
        for job in jobs.values():
            job.kill()

    hashes = weight_file_hashes(disk / 'unpatched', steps)
    if not hashes or weight_file_hashes(disk / 'swift-guard', steps) != hashes:
        raise SystemExit('The two jobs saved different weights, so their times cannot be compared.')
    pauses = {}
    for name, timed in saves.items():
        pauses[name] = statistics.median(save.pause for save in timed)
        total = statistics.median(save.total for save in timed)
        each = ' '.join(f'{save.pause:.2f}' for save in timed)
        print(f'  {name:12} pauses for {pauses[name]:.2f} s ({each}), and has finished after {total:.2f} s')
    share = pauses['swift-guard'] / pauses['unpatched']
    print(f'  The pause is {share:.0%} of the unpatched one: {1 / share:.2f} times as fast. The files are identical.')


def run(folder: Path, section: str | None = None) -> None:
    """Print the median pause for a save, in one section or in both."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    in_process(build_model, folder / 'model', SIZES)
    megabytes = sum(file.stat().st_size for file in (folder / 'model').glob('*.safetensors')) / 1e6
    flags = {
        **EXACT,
        **BF16,
        'model': folder / 'model',
        'model_type': 'qwen3_5_moe',
        'template': 'qwen3_5',
        'external_plugins': ROOT / 'tests/harness/vision_plugin.py',
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', datasets.chat_rows(64)),
        'expert_model_parallel_size': EXPERT_RANKS,
        'freeze_parameters_regex': r'\.experts\.',
        'micro_batch_size': 1,
        'lr': 0,  # swift-guard corrects some gradients, and the two jobs must save the same weights
        'save_steps': 1,
    }
    print(f'Saves of a Qwen3.5-MoE of {megabytes:.0f} MB at EP {EXPERT_RANKS}, on CPU ranks')
    if section in (None, 'default'):
        print('By default:')
        compare({**flags, 'save_total_limit': 2}, folder / 'default', folder / 'default', SAVES['default'])
    if section in (None, 'async'):
        print(f'With --async_save true, on a disk that writes {network_fs.SLOW_BYTES_PER_SECOND / 1e6:.0f} MB/s:')
        with network_fs.mounted(network_fs.SLOW_WRITES, folder / 'disk', folder / 'slow') as slow_disk:
            compare({**flags, 'async_save': True}, folder / 'async', slow_disk, SAVES['async'])
