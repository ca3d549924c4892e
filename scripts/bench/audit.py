"""Measure `swift-guard audit` on 1,000 unpatched runs of four kinds, with logs of 5,000 steps."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from swift_guard.run import record, step_log
from swift_guard.upstream import Json
from tests.harness import datasets, tiny_models
from tests.harness.ranks import in_process
from tests.harness.training import EXACT, train, without

RUNS = 1000
LOGGED_STEPS = 5000


def train_originals(folder: Path) -> list[Path]:
    """Train the runs that are copied: SFT and DPO on a dense model, and full and LoRA training of a MoE under TP."""
    for family in ('qwen3', 'qwen3_moe'):
        in_process(tiny_models.build, family, folder / family, 0)
    chat = datasets.write_jsonl(folder / 'chat.jsonl', datasets.chat_rows(20))
    pairs = datasets.write_jsonl(folder / 'pairs.jsonl', datasets.preference_rows(20))
    dense = {**EXACT, 'train_iters': 2, 'save_steps': 1, 'template': 'chatml', 'dataset': chat}
    dense.update(model=folder / 'qwen3', model_type='qwen3')
    moe = {**dense, 'model': folder / 'qwen3_moe', 'model_type': 'qwen3_moe'}
    moe.update(tensor_model_parallel_size=2, sequence_parallel=True)
    jobs: list[Json] = [dense, {**dense, 'rlhf_type': 'dpo', 'dataset': pairs}, moe, {**moe, 'tuner_type': 'lora'}]

    originals = []
    for index, flags in enumerate(jobs):
        ranks = flags.get('tensor_model_parallel_size', 1)
        training = train(flags, folder / f'original-{index}', ranks=ranks, env=without('all'))
        training.job.succeeded()
        (training.output_dir / record.FILE_NAME).unlink()
        lengthen_log(training.output_dir / step_log.FILE_NAME)
        originals.append(training.output_dir)
    return originals


def lengthen_log(path: Path) -> None:
    first_line = json.loads(path.read_text().splitlines()[0])
    with path.open('w') as file:
        for step in range(1, LOGGED_STEPS + 1):
            print(json.dumps({**first_line, 'iteration': f'{step}/{LOGGED_STEPS}'}), file=file)


def run(folder: Path) -> None:
    """Print the time of the command, from the start of Python to its exit."""
    os.environ['HF_HUB_OFFLINE'] = '1'
    originals = train_originals(folder)
    for index in range(RUNS):
        original = originals[index % len(originals)]
        shutil.copytree(original, folder / f'runs/{index // 10}/v{index}', symlinks=True, copy_function=os.link)

    command = [Path(sys.executable).with_name('swift-guard'), 'audit', folder / 'runs']
    start = time.perf_counter()
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    print(result.stdout.splitlines()[-1])
    print(f'{RUNS:,} runs took {seconds:.1f} s, with their files in the page cache.')
