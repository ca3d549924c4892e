"""`plan` accepts exactly the layouts that the trainer can run."""

import random

import pytest

from swift_guard.preflight.job import CP, EP, ETP, FIRST, PP, TP, VPP
from tests.harness import ROOT
from tests.harness.checking import report
from tests.harness.ranks import Job
from tests.harness.training import megatron_main

QUICK, ALL = 8, 120
# Each flag's usual values, and its odd ones.
_CHOICES = {
    TP: ([None, 2], [3, 4]),
    PP: ([None, 2], [3, 4]),
    CP: ([None, None, None, 2], [3]),
    EP: ([None, 2], [3, 4]),
    ETP: ([None], [2]),
    VPP: ([None], [2, 2, 3]),
    FIRST: ([None], [1, 3, 4]),
    'sequence_parallel': ([True], [False]),
    'padding_free': ([True, False], [False]),
    'micro_batch_size': ([1], [2, 3]),
    'global_batch_size': ([4, 12], [2, 6]),
    'tuner_type': (['full', 'full', 'lora'], ['lora']),
}


def draw(seed):
    """Few values are odd, so that about half of the layouts are legal and the others break few rules at once."""
    rng = random.Random(seed)
    while True:
        flags = {name: rng.choice(values[rng.random() < 0.15]) for name, values in _CHOICES.items()}
        ranks = (flags[TP] or 1) * (flags[PP] or 1) * (flags[CP] or 1) * rng.choice([1, 1, 2])
        if 1 < (ranks := ranks + (rng.random() < 0.05)) <= (4 if seed < QUICK else 6):
            family = rng.choice(['qwen3', 'llama', 'qwen3_moe', 'qwen3_5_moe'])
            mtp = family == 'qwen3_5_moe' and rng.random() < 0.5
            return family, ranks, {**flags, 'mtp_num_layers': 1 if mtp else None}


def agreed_verdict(seed, sft, tiny, folder):
    family, ranks, layout = draw(seed)
    flags = {**sft, **tiny(family), **layout, 'train_iters': 1, 'output_dir': folder / str(seed), 'merge_lora': False}
    flags['external_plugins'] = ROOT / 'tests/harness/vision_plugin.py'
    job = Job(megatron_main, flags, ranks=ranks).wait(grace=1)
    planned, runs = report('plan', flags, ranks=ranks), set(job.exit_codes) == {0}
    errors = [error[-600:] for error in job.errors if error]
    assert planned['ok'] == runs, (family, ranks, layout, planned['faults'], errors[:1])
    return runs


@pytest.mark.long
def test_some_layouts(sft, tiny, tmp_path):
    assert {agreed_verdict(seed, sft, tiny, tmp_path) for seed in range(QUICK)} == {True, False}


@pytest.mark.long
@pytest.mark.parametrize('seed', range(QUICK, ALL))
def test_many_layouts(sft, tiny, tmp_path, seed):
    print('runs' if agreed_verdict(seed, sft, tiny, tmp_path) else 'refused')
