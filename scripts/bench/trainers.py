"""`megatron sft` on the portable backend against `swift sft` and TRL, on the same tokens of SmolLM2-135M."""

import os
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

from scripts import model_source
from scripts.bench.measuring import MIB, Measured, Turns, measure_steps, on_gpu, result_of, start_megatron
from tests.harness import datasets
from tests.harness.ranks import Job, in_process
from tests.harness.reference import encode
from tests.harness.training import LEAN, OFFLINE, argv

ROWS = 8
STEPS = 6
# For every contender. Page faults would otherwise take a good part of a step.
ALLOCATOR = {'THP_MEM_ALLOC_ENABLE': '1', 'MALLOC_MMAP_MAX_': '0', 'MALLOC_TRIM_THRESHOLD_': str(1 << 40)}
UNTOUCHED = {'SWIFT_GUARD_DEVICE': 'auto', 'SWIFT_GUARD_DISABLE': 'all'}


def _chat_rows() -> list[dict[str, Any]]:
    """From 50 to 350 tokens, about half of them in the answer."""
    rng = random.Random(0)

    def turn(role: str, most: int) -> dict[str, str]:
        return {'role': role, 'content': ' '.join(rng.choices(datasets.WORDS, k=rng.randint(most // 10, most)))}

    return [{'messages': [turn('user', 140), turn('assistant', 180)]} for _ in range(ROWS)]


def _trainer_flags(batch: int, folder: Path) -> dict[str, Any]:
    schedule = {'per_device_train_batch_size': batch, 'gradient_accumulation_steps': ROWS // batch, 'max_steps': STEPS}
    plain = {'gradient_checkpointing': False, 'bf16': on_gpu(), 'fp16': False, 'dataloader_num_workers': 0}
    quiet = {'save_strategy': 'no', 'report_to': 'none', 'output_dir': str(folder / 'out')}
    return {**schedule, **plain, **quiet, 'optim': 'adamw_torch_fused', 'use_cpu': not on_gpu()}


def _leave_torchrun() -> None:
    for name in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE'):
        del os.environ[name]


def _swift_sft(flags: dict[str, Any], batch: int, folder: Path, measure: Any) -> Measured:
    _leave_torchrun()
    from swift.pipelines import sft_main

    result = measure()
    own = {'tuner_type': 'full', 'torch_dtype': 'bfloat16' if on_gpu() else 'float32', 'use_logits_to_keep': True}
    sft_main(argv({**OFFLINE, **flags, **_trainer_flags(batch, folder), **own}))
    return result()


def _trl(model: str, rows: list[Any], batch: int, folder: Path, measure: Any) -> Measured:
    _leave_torchrun()
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    result = measure()
    masked = [{'input_ids': r['input_ids'], 'completion_mask': [int(n != -100) for n in r['labels']]} for r in rows]
    own = {'completion_only_loss': True, 'max_length': None}
    own['model_init_kwargs'] = {'dtype': 'bfloat16' if on_gpu() else 'float32'}
    SFTTrainer(
        model, SFTConfig(**_trainer_flags(batch, folder), **own), train_dataset=Dataset.from_list(masked)
    ).train()
    return result()


def _matrix_sizes(config: dict[str, Any]) -> tuple[int, int]:
    """Count the parameters of the matrices that multiply each token: in a dense model's layers, and in its head."""
    width = config['hidden_size']
    head_size = config.get('head_dim') or width // config['num_attention_heads']
    attention = 2 * width * head_size * (config['num_attention_heads'] + config['num_key_value_heads'])
    layer = attention + 3 * width * config['intermediate_size']
    return config['num_hidden_layers'] * layer, config['vocab_size'] * width


def _matmul_peak() -> float:
    import torch

    size, dtype, device = (8192, torch.bfloat16, 'cuda') if on_gpu() else (2048, torch.float32, 'cpu')
    matrix, times = torch.randn(size, size, dtype=dtype, device=device), []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def compare(folder: Path) -> None:
    os.environ.update(ALLOCATOR)  # for the processes that start from here on
    model = model_source.find(folder)
    data = datasets.write_jsonl(folder / 'rows.jsonl', _chat_rows())
    flags = {**model.flags, 'dataset': data, 'max_length': 4096}
    rows = in_process(encode, flags)
    tokens, supervised = sum(len(r['labels']) for r in rows), sum(n != -100 for r in rows for n in r['labels'])
    ours = {**flags, 'micro_batch_size': ROWS, 'global_batch_size': ROWS, 'train_iters': STEPS}
    ours.update(recompute_granularity='none', use_distributed_optimizer=False)
    untouched = partial(Job, env=UNTOUCHED)
    # Their best on a CPU, where larger batches were slower, padded or not.
    swift_batch, trl_batch = (ROWS, ROWS) if on_gpu() else (2, 1)
    contenders = {
        'megatron sft, lean head': partial(start_megatron, ours, folder, LEAN),
        f'swift sft, batch {swift_batch}': partial(untouched, _swift_sft, flags, swift_batch, folder / 'swift'),
        f'TRL, batch {trl_batch}': partial(untouched, _trl, str(model.folder), rows, trl_batch, folder / 'trl'),
    }
    body, head = _matrix_sizes(model.config)
    peak = _matmul_peak()
    needed = 6 * (body * tokens + head * supervised)
    print(f'{model.name}: {tokens:,} tokens a step, {supervised:,} supervised. Matmul peak {peak / 1e9:,.0f} GFLOP/s')
    seconds = {}
    turns = (Turns(folder, seat, len(contenders), STEPS) for seat in range(len(contenders)))
    jobs = {name: start(partial(measure_steps, 3, False, next(turns))) for name, start in contenders.items()}
    for name, job in jobs.items():
        seconds[name] = (found := result_of(job)).seconds
        share = needed / found.seconds / peak
        print(f'  {name:28}{tokens / found.seconds:8,.0f} tokens/s  {share:4.0%} of peak  {found.peak / MIB:6,.0f} MiB')
    best, other = (min(t for name, t in seconds.items() if ('megatron' in name) == own) for own in (True, False))
    print(f'  {other / best:.2f} times as many tokens a second as the fastest other trainer')
