"""Compare `megatron sft` on the portable backend with `swift sft` and TRL, on the same tokens of SmolLM2-135M."""

import os
import random
import time
from functools import partial
from pathlib import Path
from typing import Any

from scripts import model_source
from scripts.bench.measuring import MIB, Flags, Measured, Turns, measure_steps, on_gpu, result_of, start_megatron
from tests.harness import datasets
from tests.harness.ranks import Job, in_process
from tests.harness.reference import encode
from tests.harness.training import LEAN, OFFLINE, argv

ROWS = 8  # every step trains on these same rows
STEPS = 6
WARM_UP_STEPS = 3
IGNORED_LABEL = -100  # the label of a token that is not supervised
# Every contender runs with these allocator settings. Page faults would otherwise take much of a step.
ALLOCATOR = {'THP_MEM_ALLOC_ENABLE': '1', 'MALLOC_MMAP_MAX_': '0', 'MALLOC_TRIM_THRESHOLD_': str(1 << 40)}
WITHOUT_SWIFT_GUARD = {'SWIFT_GUARD_DEVICE': 'auto', 'SWIFT_GUARD_DISABLE': 'all'}
MEGATRON = 'megatron sft, lean head'


def chat_rows() -> list[dict[str, Any]]:
    """Return rows of 50 to 350 tokens, about half of which are in the response."""
    rng = random.Random(0)

    def message(role: str, max_words: int) -> dict[str, str]:
        words = rng.choices(datasets.WORDS, k=rng.randint(max_words // 10, max_words))
        return {'role': role, 'content': ' '.join(words)}

    return [{'messages': [message('user', 140), message('assistant', 180)]} for _ in range(ROWS)]


def dtype_name() -> str:
    return 'bfloat16' if on_gpu() else 'float32'


def transformers_flags(batch_size: int, folder: Path) -> Flags:
    """Return the arguments of transformers' Trainer, on which both `swift sft` and TRL are built."""
    return {
        'per_device_train_batch_size': batch_size,
        'gradient_accumulation_steps': ROWS // batch_size,
        'max_steps': STEPS,
        'gradient_checkpointing': False,
        'bf16': on_gpu(),
        'fp16': False,
        'dataloader_num_workers': 0,
        'save_strategy': 'no',
        'report_to': 'none',
        'output_dir': str(folder / 'out'),
        'optim': 'adamw_torch_fused',
        'use_cpu': not on_gpu(),
    }


def unset_torchrun_variables() -> None:
    """Remove the variables that the harness sets, so that the trainer runs as a single process."""
    for name in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE'):
        del os.environ[name]


def train_with_swift(flags: Flags, batch_size: int, folder: Path, setup: Any) -> Measured:
    """Run `swift sft` in this process, and return what the setup measured."""
    unset_torchrun_variables()
    from swift.pipelines import sft_main

    result = setup()
    swift_flags = {'tuner_type': 'full', 'torch_dtype': dtype_name(), 'use_logits_to_keep': True}
    sft_main(argv({**OFFLINE, **flags, **transformers_flags(batch_size, folder), **swift_flags}))
    return result()


def train_with_trl(model: str, encoded_rows: list[Any], batch_size: int, folder: Path, setup: Any) -> Measured:
    """Run TRL's SFTTrainer in this process on ms-swift's tokens, and return what the setup measured."""
    unset_torchrun_variables()
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    result = setup()
    masked_rows = []
    for row in encoded_rows:
        mask = [int(label != IGNORED_LABEL) for label in row['labels']]
        masked_rows.append({'input_ids': row['input_ids'], 'completion_mask': mask})
    config = SFTConfig(
        **transformers_flags(batch_size, folder),
        completion_only_loss=True,
        max_length=None,
        model_init_kwargs={'dtype': dtype_name()},
    )
    SFTTrainer(model, config, train_dataset=Dataset.from_list(masked_rows)).train()
    return result()


def needed_flops(config: dict[str, Any], tokens: int, supervised_tokens: int) -> int:
    """Return the operations of the matrix products that one step of a dense model needs."""
    width = config['hidden_size']
    head_size = config.get('head_dim') or width // config['num_attention_heads']
    attention_parameters = 2 * width * head_size * (config['num_attention_heads'] + config['num_key_value_heads'])
    mlp_parameters = 3 * width * config['intermediate_size']
    layer_parameters = config['num_hidden_layers'] * (attention_parameters + mlp_parameters)
    output_parameters = config['vocab_size'] * width
    # Per token, a parameter takes 2 operations in the forward pass and 4 in the backward pass.
    return 6 * (layer_parameters * tokens + output_parameters * supervised_tokens)


def peak_flops() -> float:
    """Return the operations per second of the fastest of 20 large matrix products."""
    import torch

    if on_gpu():
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device='cuda')
    else:
        matrix = torch.randn(2048, 2048, dtype=torch.float32, device='cpu')
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for a GPU to finish
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)


def start_trainers(model: model_source.Model, flags: Flags, encoded_rows: list[Any], folder: Path) -> dict[str, Job]:
    """Start the three trainers, which take one step each in turn."""

    def setup(position: int) -> Any:
        turns = Turns(folder, position, contenders=3, steps=STEPS)
        return partial(measure_steps, skip=WARM_UP_STEPS, trim=False, turns=turns)

    megatron_flags = {
        **flags,
        'micro_batch_size': ROWS,
        'global_batch_size': ROWS,
        'train_iters': STEPS,
        'recompute_granularity': 'none',
        'use_distributed_optimizer': False,
    }
    # On a CPU, these batch sizes were each trainer's fastest. Larger batches were slower, padded or not.
    swift_batch = ROWS if on_gpu() else 2
    trl_batch = ROWS if on_gpu() else 1
    start = partial(Job, env=WITHOUT_SWIFT_GUARD)
    megatron = start_megatron(megatron_flags, folder, LEAN, setup(0))
    swift = start(train_with_swift, flags, swift_batch, folder / 'swift', setup(1))
    trl = start(train_with_trl, str(model.folder), encoded_rows, trl_batch, folder / 'trl', setup(2))
    return {MEGATRON: megatron, f'swift sft, batch {swift_batch}': swift, f'TRL, batch {trl_batch}': trl}


def run(folder: Path) -> None:
    """Print each trainer's throughput, its share of the machine's peak speed, and its peak memory."""
    os.environ.update(ALLOCATOR)  # for the processes that start from here on
    model = model_source.find(folder)
    flags = {**model.flags, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', chat_rows()), 'max_length': 4096}
    encoded_rows = in_process(encode, flags)
    tokens = sum(len(row['labels']) for row in encoded_rows)
    supervised = tokens - sum(row['labels'].count(IGNORED_LABEL) for row in encoded_rows)
    needed = needed_flops(model.config, tokens, supervised)
    peak = peak_flops()
    print(f'{model.name}: {tokens:,} tokens per step, {supervised:,} supervised. Peak speed {peak / 1e9:,.0f} GFLOP/s')

    seconds = {}
    for name, job in start_trainers(model, flags, encoded_rows, folder).items():
        result = result_of(job)
        seconds[name] = result.seconds
        share = needed / result.seconds / peak
        print(
            f'  {name:28}{tokens / result.seconds:8,.0f} tokens/s  {share:4.0%} of peak  {result.peak / MIB:6,.0f} MiB'
        )
    megatron_seconds = seconds.pop(MEGATRON)
    print(
        f'  {min(seconds.values()) / megatron_seconds:.2f} times as many tokens per second as the fastest other trainer'
    )
