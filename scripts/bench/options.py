"""The lean head and the precomputed reference, each against stock's path."""

import random
import string
from functools import partial
from pathlib import Path

from scripts.bench.measuring import MIB, body, measure_steps, megatron, on_gpu, save_random_model
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import LEAN, PRECOMPUTED

VOCABULARY, ROW_TOKENS, ROWS = 248_320, 512, 8
TEMPLATE_TOKENS, ANSWER_END_TOKENS = 21, 2  # of chatml, at one token a byte


def letters(rng: random.Random, count: int) -> str:
    return ''.join(rng.choices(string.ascii_lowercase, k=count))


def _row(rng: random.Random, question: int, answer: int) -> dict[str, object]:
    text = partial(letters, rng)
    turns = [{'role': 'user', 'content': text(question)}, {'role': 'assistant', 'content': text(answer)}]
    return {'messages': turns, 'rejected_response': text(answer)}


def lean_head(folder: Path) -> None:
    width = 2048 if on_gpu() else 256
    model = in_process(save_random_model, folder / 'model', {**body(width, 2), 'vocab_size': VOCABULARY})
    rng, answer = random.Random(0), ROW_TOKENS // 2 - ANSWER_END_TOKENS
    rows = [{'messages': _row(rng, ROW_TOKENS - TEMPLATE_TOKENS - answer, answer)['messages']} for _ in range(ROWS)]
    flags = {**model, 'dataset': datasets.write_jsonl(folder / 'rows.jsonl', rows), 'max_length': ROW_TOKENS}
    flags.update(micro_batch_size=ROWS, global_batch_size=ROWS, train_iters=20 if on_gpu() else 5)
    print(f'Lean head: vocabulary {VOCABULARY:,}, 2 layers of width {width}, {ROWS * ROW_TOKENS:,} tokens')
    stock = megatron(flags, folder, {})  # it does the same work whatever is supervised
    print(f'  stock                  {stock.seconds:7.3f} s  {(stock.peak - stock.resident) / MIB:7,.0f} MiB in a step')
    for name, changes in (('half', {}), ('all', {'loss_scale': 'all'})):
        lean = megatron({**flags, **changes}, folder, LEAN)
        memory = lean.peak - lean.resident
        print(
            f'  lean, {name:4} supervised  {lean.seconds:7.3f} s  {memory / MIB:7,.0f} MiB: '
            f'{stock.seconds / lean.seconds:.2f} times as fast in 1/{(stock.peak - stock.resident) / memory:.1f}'
        )


def reference(folder: Path) -> None:
    width, layers, pairs, steps = (2048, 4, 16, 8) if on_gpu() else (512, 8, 4, 5)
    model = in_process(save_random_model, folder / 'model', body(width, layers))
    rng = random.Random(0)
    rows = datasets.write_jsonl(folder / 'rows.jsonl', [_row(rng, 100, 135) for _ in range(pairs * steps)])
    flags = {**model, 'rlhf_type': 'dpo', 'dataset': rows, 'max_length': 1024, 'train_iters': 2 * steps}
    flags.update(micro_batch_size=pairs, global_batch_size=pairs)
    weights = (model['model'] / 'model.safetensors').stat().st_size * (1 if on_gpu() else 2)
    print(f'DPO, second epoch: {layers} layers of width {width}, {weights / MIB:,.0f} MiB of weights')
    stock, ours = (megatron(flags, folder, env, partial(measure_steps, steps)) for env in ({}, PRECOMPUTED))
    for name, each in (('stock', stock), ('precomputed', ours)):
        print(f'  {name:12}{each.seconds:7.3f} s  {each.resident / MIB:7,.0f} MiB held, {each.peak / MIB:,.0f} at peak')
    print(f'  {stock.seconds / ours.seconds:.2f} times as fast, {(stock.resident - ours.resident) / MIB:,.0f} MiB less')
