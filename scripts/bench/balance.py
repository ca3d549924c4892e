"""Compare balanced steps (SWIFT_GUARD_BALANCE=1) with unpatched ms-swift, with packing and with an ideal dataset.

The ideal dataset has rows of one length, which cost as much in total as the real rows.
"""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts import model_source
from scripts.bench.measuring import (
    MIB,
    TEMPLATE_TOKENS,
    Flags,
    Measured,
    layer_sizes,
    on_gpu,
    random_letters,
    rank_count,
    run_in_turns,
    save_random_model,
)
from swift_guard.common import arithmetic, timing
from swift_guard.speed.balance import planner
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import BALANCED, LEAN, PRECOMPUTED, as_unpatched

# For each row, the tokens of each of its sequences: one sequence for SFT, and two for a preference pair.
Lengths = list[list[int]]

SIGMA = 0.9  # of the log-normal distribution of the rows' lengths
PAIR_SIGMA = 0.3  # of the log-normal ratio between the two sequences of a pair
MAX_LENGTH = 2048
PACKING = {'packing': True, 'padding_free': True, 'micro_batch_size': 1, 'dataloader_multiprocessing_context': 'fork'}


@dataclass
class Case:
    """A job on which the contenders are compared."""

    title: str
    steps: int  # the first step is not timed
    flags: Flags

    @property
    def sequences_per_row(self) -> int:
        return 2 if 'rlhf_type' in self.flags else 1


DPO = Case('DPO on DP 2', 25, {'rlhf_type': 'dpo', 'micro_batch_size': 1, 'global_batch_size': 16})
PIPELINE = Case('SFT on PP 2', 9, {'pipeline_model_parallel_size': 2, 'micro_batch_size': 1, 'global_batch_size': 64})
PADDED = Case('Padded SFT on DP 2', 6, {'padding_free': False, 'micro_batch_size': 4, 'global_batch_size': 64})


def draw_lengths(rows: int, sequences_per_row: int, median: int, shortest: int) -> Lengths:
    """Return log-normal lengths. A row outside the limits is drawn again, as upstream would delete a long one."""
    rng = random.Random(0)
    lengths = []
    while len(lengths) < rows:
        chosen = median * rng.lognormvariate(0, SIGMA)
        rejected = chosen * rng.lognormvariate(0, PAIR_SIGMA)
        row = [round(chosen), round(rejected)][:sequences_per_row]
        if min(row) >= shortest and max(row) <= MAX_LENGTH:
            lengths.append(row)
    return lengths


def write_rows(path: Path, lengths: Lengths, make_text: Callable[[int], str], template_tokens: int) -> Path:
    """Write rows that have these lengths once the template has added its tokens."""
    rows = []
    for row_lengths in lengths:
        question_length = (min(row_lengths) - template_tokens) // 2
        responses = [make_text(length - template_tokens - question_length) for length in row_lengths]
        question = make_text(question_length)
        row = {'messages': [{'role': 'user', 'content': question}, {'role': 'assistant', 'content': responses[0]}]}
        if len(responses) == 2:
            row['rejected_response'] = responses[1]
        rows.append(row)
    return datasets.write_jsonl(path, rows)


def operations_of(width: int, layers: int) -> arithmetic.ModelFlops:
    """Return the operation counts of the dense model that `layer_sizes` describes."""
    per_token = 24 * width * width * layers
    of_attention = 4 * width * layers
    return arithmetic.ModelFlops(layers, 0, per_token, 0, 0, 0, of_attention, 0, 0, True)


def length_of_mean_cost(lengths: Lengths, model: arithmetic.ModelFlops) -> int:
    """Return the length at which a sequence costs as much as these sequences do on average."""

    def cost(tokens: Any) -> Any:
        return model.token * tokens + model.attention(tokens)

    mean_cost = cost(np.array(lengths, float)).mean()
    cost_by_length = cost(np.arange(MAX_LENGTH, dtype=float))
    return int(np.abs(cost_by_length - mean_cost).argmin())


def print_results(results: dict[str, Measured]) -> None:
    for name, result in results.items():
        speedup = results['unpatched'].seconds / result.seconds
        print(f'  {name:20}{result.seconds:7.3f} s  {speedup:5.2f} times as fast  {result.peak / MIB:6,.0f} MiB')


def compare_on(case: Case, folder: Path) -> None:
    """Train the five contenders on one job, and print their times and peak memory."""
    width, layers = (2048, 8) if on_gpu() else (256, 2)
    model = in_process(save_random_model, folder / 'model', layer_sizes(width, layers))
    batch_size = case.flags['global_batch_size']

    lengths = draw_lengths(case.steps * batch_size, case.sequences_per_row, median=250, shortest=32)
    timed_lengths = lengths[batch_size:]
    tokens_per_step = sum(map(sum, timed_lengths)) / (case.steps - 1)
    ideal_length = length_of_mean_cost(timed_lengths, operations_of(width, layers))
    ideal_lengths = [[ideal_length] * case.sequences_per_row] * len(lengths)

    make_text = partial(random_letters, random.Random(0))
    dataset = write_rows(folder / 'rows.jsonl', lengths, make_text, TEMPLATE_TOKENS)
    ideal_dataset = write_rows(folder / 'ideal.jsonl', ideal_lengths, make_text, TEMPLATE_TOKENS)
    flags = {
        **model,
        **case.flags,
        'dataset': dataset,
        'max_length': MAX_LENGTH,
        'train_iters': case.steps,
        'recompute_granularity': 'none',
    }

    # A step of packs has about as many tokens as a step of rows, and the same number of packs on each rank.
    pack_length = MAX_LENGTH * case.sequences_per_row
    packs_per_step = max(1, round(tokens_per_step / pack_length / rank_count())) * rank_count()
    packing_flags = {**flags, **PACKING, 'packing_length': pack_length, 'global_batch_size': packs_per_step}

    contenders = {
        'unpatched': (flags, as_unpatched()),
        'default patches': (flags, {}),
        'balanced': (flags, BALANCED),
        'ideal': ({**flags, 'dataset': ideal_dataset}, as_unpatched()),
        'unpatched, packing': (packing_flags, as_unpatched()),
    }
    results = run_in_turns(contenders, folder, skip=1)
    # A step of full packs holds other rows, so its time is scaled to the same number of tokens.
    results['unpatched, packing'].seconds *= tokens_per_step / (packs_per_step * pack_length)

    print(
        f'{case.title}: {batch_size} rows of {tokens_per_step:,.0f} tokens per step, {layers} layers of width {width}'
    )
    print_results(results)
    print(f'  balanced takes {results["balanced"].seconds / results["ideal"].seconds:.2f} times as long as the ideal')


def compare_with_all_options(folder: Path) -> None:
    """Time the second epoch of DPO on the demo's model, with balancing and two other options, and with no patch."""
    model = model_source.find(folder)
    batch_size = DPO.flags['global_batch_size']
    steps_per_epoch = 2
    rng = random.Random(0)

    def random_words(count: int) -> str:
        return ' '.join(rng.choices(datasets.WORDS[:8], k=count))

    lengths = draw_lengths(batch_size * steps_per_epoch, DPO.sequences_per_row, median=100, shortest=16)
    flags = {
        **model.flags,
        **DPO.flags,
        'dataset': write_rows(folder / 'rows.jsonl', lengths, random_words, template_tokens=11),
        'max_length': 8 * MAX_LENGTH,  # enough for a generated model, which has one token per byte
        'train_iters': 2 * steps_per_epoch,
        'recompute_granularity': 'none',
    }
    contenders = {
        'unpatched': (flags, as_unpatched()),
        'all three options': (flags, {**BALANCED, **LEAN, **PRECOMPUTED}),
    }
    results = run_in_turns(contenders, folder, skip=steps_per_epoch)
    print(f'DPO of {model.name} on DP {rank_count()}, second epoch: {batch_size} pairs per step')
    print_results(results)


def time_the_planner(folder: Path) -> None:
    """Print how long the planner takes for one step of a large job. Nothing is trained."""
    ranks = 512
    rows_per_step = 4096
    row_count = 20 * rows_per_step
    model = operations_of(width=4096, layers=36)
    lengths = 1 + np.random.default_rng(0).lognormal(math.log(1000), SIGMA, (row_count, 1)).astype(int)
    rows = planner.SampleLengths(lengths, np.zeros(row_count, bool))
    steps = np.arange(row_count).reshape(-1, rows_per_step // ranks, ranks, 1)  # step, micro-batch, rank, row

    print(f'Planning a step of {rows_per_step:,} rows for {ranks} ranks')
    layouts = {'DP': {}, 'padded': {'padded': True}, 'PP 4': {'stages': 4}, 'PP 4, EP 8': {'stages': 4, 'peers': 8}}
    for name, layout in layouts.items():
        time_model = timing.CostModel(model, timing.Layout(ranks, **layout), timing.ACCELERATOR)
        step_planner = planner.Planner(rows, time_model, steps)
        milliseconds = []
        for step in steps:
            start = time.perf_counter()
            step_planner.plan(step).of_rank(0)
            milliseconds.append(1e3 * (time.perf_counter() - start))
        print(f'  {name:12}{statistics.median(milliseconds):5.1f} ms, at most {max(milliseconds):.1f} ms')


SECTIONS = {
    'dpo': partial(compare_on, DPO),
    'pipeline': partial(compare_on, PIPELINE),
    'padded': partial(compare_on, PADDED),
    'options': compare_with_all_options,
    'planning': time_the_planner,
}


def run(folder: Path, section: str | None = None) -> None:
    """Run the named section, or all sections."""
    names = [section] if section else list(SECTIONS)
    for name in names:
        if name == 'pipeline' and rank_count() < 2:
            print(f'{PIPELINE.title} needs two GPUs, and did not run.')
            continue
        (folder / name).mkdir()
        SECTIONS[name](folder / name)
