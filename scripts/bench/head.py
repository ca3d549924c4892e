"""Compare chunked cross-entropy (SWIFT_GUARD_LEAN_HEAD=1) with upstream's loss, on a model with a large vocabulary."""

import random
from pathlib import Path

from scripts.bench.measuring import (
    MIB,
    TEMPLATE_TOKENS,
    layer_sizes,
    on_gpu,
    random_pair,
    run_megatron,
    save_random_model,
)
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import LEAN

VOCABULARY = 248_320  # as in Qwen3.5
ROWS = 8
ROW_TOKENS = 512
RESPONSE_END_TOKENS = 2  # chatml ends a response with two tokens, which are supervised too


def write_rows(path: Path) -> Path:
    """Write rows of ROW_TOKENS tokens, half of which are supervised."""
    rng = random.Random(0)
    response_length = ROW_TOKENS // 2 - RESPONSE_END_TOKENS
    question_length = ROW_TOKENS - TEMPLATE_TOKENS - response_length
    pairs = [random_pair(rng, question_length, response_length) for _ in range(ROWS)]
    return datasets.write_jsonl(path, [{'messages': pair['messages']} for pair in pairs])


def run(folder: Path) -> None:
    """Print the time and the memory of a step, with half and with all of the tokens supervised."""
    width, steps = (2048, 20) if on_gpu() else (256, 5)
    model = in_process(save_random_model, folder / 'model', {**layer_sizes(width, 2), 'vocab_size': VOCABULARY})
    flags = {
        **model,
        'dataset': write_rows(folder / 'rows.jsonl'),
        'max_length': ROW_TOKENS,
        'micro_batch_size': ROWS,
        'global_batch_size': ROWS,
        'train_iters': steps,
    }
    print(f'Chunked cross-entropy: vocabulary {VOCABULARY:,}, 2 layers of width {width}, {ROWS * ROW_TOKENS:,} tokens')

    # Upstream's loss does the same work however many tokens are supervised, so it runs once.
    upstream = run_megatron(flags, folder, {})
    upstream_memory = upstream.peak - upstream.resident
    print(f"  upstream's loss           {upstream.seconds:7.3f} s  {upstream_memory / MIB:7,.0f} MiB in a step")

    for supervised, changes in (('half', {}), ('all', {'loss_scale': 'all'})):
        chunked = run_megatron({**flags, **changes}, folder, LEAN)
        memory = chunked.peak - chunked.resident
        print(
            f'  chunked, {supervised:4} supervised  {chunked.seconds:7.3f} s  {memory / MIB:7,.0f} MiB: '
            f'{upstream.seconds / chunked.seconds:.2f} times as fast, in 1/{upstream_memory / memory:.1f} of the memory'
        )
