"""Compare DPO with a precomputed reference (SWIFT_GUARD_PRECOMPUTE_REFERENCE=1) and DPO with a reference model."""

import random
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scripts.bench.measuring import (
    MIB,
    layer_sizes,
    measure_steps,
    on_gpu,
    random_pair,
    run_megatron,
    save_random_model,
)
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import PRECOMPUTED


class Sizes(NamedTuple):
    width: int
    layers: int
    pairs_per_step: int
    steps_per_epoch: int


ON_A_GPU = Sizes(width=2048, layers=4, pairs_per_step=16, steps_per_epoch=8)
ON_A_CPU = Sizes(width=512, layers=8, pairs_per_step=4, steps_per_epoch=5)


def run(folder: Path) -> None:
    """Print the time and the memory of a step in the second epoch."""
    sizes = ON_A_GPU if on_gpu() else ON_A_CPU
    model = in_process(save_random_model, folder / 'model', layer_sizes(sizes.width, sizes.layers))
    rng = random.Random(0)
    pairs = [random_pair(rng, 100, 135) for _ in range(sizes.pairs_per_step * sizes.steps_per_epoch)]
    flags = {
        **model,
        'rlhf_type': 'dpo',
        'dataset': datasets.write_jsonl(folder / 'rows.jsonl', pairs),
        'max_length': 1024,
        'train_iters': 2 * sizes.steps_per_epoch,
        'micro_batch_size': sizes.pairs_per_step,
        'global_batch_size': sizes.pairs_per_step,
    }
    weight_bytes = (model['model'] / 'model.safetensors').stat().st_size
    if not on_gpu():
        weight_bytes *= 2  # the file is in bf16, and a CPU trains in fp32
    print(f'DPO, second epoch: {sizes.layers} layers of width {sizes.width}, {weight_bytes / MIB:,.0f} MiB of weights')

    measure_second_epoch = partial(measure_steps, skip=sizes.steps_per_epoch)
    with_model = run_megatron(flags, folder, {}, measure_second_epoch)
    precomputed = run_megatron(flags, folder, PRECOMPUTED, measure_second_epoch)
    for name, result in (('reference model', with_model), ('precomputed', precomputed)):
        memory = f'{result.resident / MIB:7,.0f} MiB between steps, {result.peak / MIB:,.0f} MiB at the peak'
        print(f'  {name:16}{result.seconds:7.3f} s  {memory}')
    saved_bytes = with_model.resident - precomputed.resident
    print(f'  {with_model.seconds / precomputed.seconds:.2f} times as fast, {saved_bytes / MIB:,.0f} MiB less')
