"""Balanced steps against stock's, against packing, and against rows of one length that cost the same."""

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
from scripts.bench import options
from scripts.bench.measuring import MIB, Turns, body, measure_ranks, on_gpu, save_random_model, start_megatron
from swift_guard.common import arithmetic, timing
from swift_guard.speed.balance import planner
from tests.harness import datasets
from tests.harness.ranks import in_process
from tests.harness.training import BALANCED, LEAN, PRECOMPUTED, as_stock

SIGMA, MAX_LENGTH = 0.9, 2048
PACKING = {'packing': True, 'padding_free': True, 'micro_batch_size': 1, 'dataloader_multiprocessing_context': 'fork'}


@dataclass
class Case:
    name: str
    steps: int  # the first is not timed
    flags: dict[str, Any]

    @property
    def pairs(self) -> bool:
        return 'rlhf_type' in self.flags


CASES = {
    'dpo': Case('DPO on DP 2', 25, {'rlhf_type': 'dpo', 'micro_batch_size': 1, 'global_batch_size': 16}),
    'pipeline': Case(
        'SFT on PP 2', 9, {'pipeline_model_parallel_size': 2, 'micro_batch_size': 1, 'global_batch_size': 64}
    ),
    'padded': Case('Padded SFT on DP 2', 6, {'padding_free': False, 'micro_batch_size': 4, 'global_batch_size': 64}),
}


def _lengths(count: int, sequences: int, median: int, shortest: int) -> list[list[int]]:
    """Rows outside the limits are left out, as upstream deletes long ones. The answers of a pair differ a bit."""
    rng, rows = random.Random(0), []
    while len(rows) < count:
        length = median * rng.lognormvariate(0, SIGMA)
        row = [round(length), round(length * rng.lognormvariate(0, 0.3))][:sequences]
        rows += [row] if shortest <= min(row) <= max(row) <= MAX_LENGTH else []
    return rows


def _write(path: Path, lengths: list[list[int]], text: Callable[[int], str], around: int) -> Path:
    """`around` is what the template adds."""

    def row(lengths: list[int]) -> dict[str, Any]:
        question = (min(lengths) - around) // 2
        answers = [text(length - around - question) for length in lengths]
        turns = [{'role': 'user', 'content': text(question)}, {'role': 'assistant', 'content': answers[0]}]
        return {'messages': turns, **({'rejected_response': answers[1]} if answers[1:] else {})}

    return datasets.write_jsonl(path, map(row, lengths))


def _arithmetic(width: int, layers: int) -> arithmetic.Arithmetic:
    """Of `body`."""
    return arithmetic.Arithmetic(layers, 0, 24 * width * width * layers, 0, 0, 0, 4 * width * layers, 0, 0, True)


def _length_of_the_same_cost(lengths: list[list[int]], model: arithmetic.Arithmetic) -> int:
    def cost(each: Any) -> Any:
        return model.token * each + model.attention(each)

    return int(np.abs(cost(np.arange(MAX_LENGTH, dtype=float)) - cost(np.array(lengths, float)).mean()).argmin())


def race(contenders: dict[str, tuple[dict[str, Any], dict[str, str]]], folder: Path, skip: int) -> dict[str, Any]:
    """They take turns, a step each. Each gives its timed steps' seconds, and the peak memory of its fullest rank."""
    jobs = {}
    for seat, (name, (flags, env)) in enumerate(contenders.items()):
        measure = partial(measure_ranks, Turns(folder, seat, len(contenders), flags['train_iters']), skip)
        jobs[name] = start_megatron(flags, folder / name, env, measure, ranks=_ranks())
    results = {name: job.wait(timeout=3600).succeeded().results for name, job in jobs.items()}
    return {name: (ranks[0].seconds, max(rank.peak for rank in ranks)) for name, ranks in results.items()}


def _ranks() -> int:
    import torch

    return min(2, torch.cuda.device_count()) if on_gpu() else 2


def _compare(case: Case, folder: Path) -> None:
    width, layers = (2048, 8) if on_gpu() else (256, 2)
    model, batch = in_process(save_random_model, folder / 'model', body(width, layers)), case.flags['global_batch_size']
    steps = case.steps
    lengths, rng = _lengths(steps * batch, 1 + case.pairs, 250, 32), random.Random(0)
    timed = lengths[batch:]
    even = [[_length_of_the_same_cost(timed, _arithmetic(width, layers))] * (1 + case.pairs)] * len(lengths)
    write = partial(_write, text=partial(options.letters, rng), around=options.TEMPLATE_TOKENS)
    flags = {**model, **case.flags, 'max_length': MAX_LENGTH, 'train_iters': steps, 'recompute_granularity': 'none'}
    flags['dataset'], tokens = write(folder / 'rows.jsonl', lengths), sum(map(sum, timed)) / (steps - 1)
    pack = MAX_LENGTH * (1 + case.pairs)
    packs = max(1, round(tokens / pack / _ranks())) * _ranks()
    contenders = {
        'stock': (flags, as_stock()),
        'default patches': (flags, {}),
        'balanced': (flags, BALANCED),
        'ideal': ({**flags, 'dataset': write(folder / 'even.jsonl', even)}, as_stock()),
        'stock, packing': ({**flags, **PACKING, 'packing_length': pack, 'global_batch_size': packs}, as_stock()),
    }
    found = race(contenders, folder, 1)
    # Packs are full, and their steps have other rows: the time is for as many tokens.
    found['stock, packing'] = found['stock, packing'][0] * tokens / (packs * pack), found['stock, packing'][1]
    print(f'{case.name}: {batch} rows of {tokens:,.0f} tokens a step, {layers} layers of width {width}')
    _show(found)
    print(f'  balanced takes {found["balanced"][0] / found["ideal"][0]:.2f} times as long as the ideal')


def _show(found: dict[str, Any]) -> None:
    for name, (seconds, peak) in found.items():
        print(f'  {name:18}{seconds:7.3f} s  {found["stock"][0] / seconds:5.2f} times as fast  {peak / MIB:6,.0f} MiB')


def _all_options(folder: Path) -> None:
    model = model_source.find(folder)
    batch = 16
    epoch = 2
    rng = random.Random(0)
    rows = _write(
        folder / 'rows.jsonl',
        _lengths(batch * epoch, 2, 100, 16),
        lambda count: ' '.join(rng.choices(datasets.WORDS[:8], k=count)),
        around=11,
    )
    flags = {**model.flags, 'dataset': rows, 'max_length': 8 * MAX_LENGTH}  # room for one token per byte
    flags.update(CASES['dpo'].flags, train_iters=2 * epoch, recompute_granularity='none')
    contenders = {'stock': (flags, as_stock()), 'all three options': (flags, {**BALANCED, **LEAN, **PRECOMPUTED})}
    found = race(contenders, folder, epoch)
    print(f'DPO of {model.name} on DP {_ranks()}, second epoch: {batch} pairs a step')
    _show(found)


def _planning(_: Path) -> None:
    model, rng = _arithmetic(4096, 36), np.random.default_rng(0)
    rows = planner.Rows(1 + rng.lognormal(math.log(1000), SIGMA, (4096 * 20, 1)).astype(int), np.zeros(4096 * 20, bool))
    steps = np.arange(len(rows.lengths)).reshape(-1, 8, 512, 1)
    print('Planning a step of 4,096 rows for 512 ranks')
    layouts = {'DP': {}, 'padded': {'padded': True}, 'PP 4': {'stages': 4}, 'PP 4, EP 8': {'stages': 4, 'peers': 8}}
    for name, layout in layouts.items():
        own, times = (
            planner.Planner(rows, timing.Timing(model, timing.Layout(512, **layout), timing.ACCELERATOR), steps),
            [],
        )
        for step in steps:
            start = time.perf_counter()
            own.deal(step).of_rank(0)
            times.append(1e3 * (time.perf_counter() - start))
        print(f'  {name:12}{statistics.median(times):5.1f} ms, at most {max(times):.1f}')


SECTIONS = {
    **{name: partial(_compare, case) for name, case in CASES.items()},
    'options': _all_options,
    'planning': _planning,
}


def compare(folder: Path, only: str = '') -> None:
    for name, section in SECTIONS.items():
        if name == 'pipeline' and _ranks() < 2:
            print(f'{CASES[name].name} needs two GPUs, and did not run.')
        elif only in ('', name):
            (folder / name).mkdir()
            section(folder / name)
