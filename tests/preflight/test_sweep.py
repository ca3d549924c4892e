"""`plan` accepts exactly the layouts that the trainer can run."""

import random

import pytest

from swift_guard.preflight.job import CP, EP, ETP, FIRST, PP, TP, VPP
from tests.harness import ROOT
from tests.harness.checking import report
from tests.harness.ranks import Job
from tests.harness.training import megatron_main

QUICK, ALL = 8, 120
_CHOICES = {
    TP: [None, None, 2, 2, 3, 4],
    PP: [None, None, 2, 2, 3, 4],
    CP: [None] * 4 + [2],
    EP: [None] * 3 + [2, 2, 3, 4],
    ETP: [None] * 5 + [2],
    VPP: [None] * 6 + [2, 2, 3],
    FIRST: [None] * 10 + [1, 3, 4],
    'sequence_parallel': [True, True, False],
    'padding_free': [True, True, False],
    'micro_batch_size': [1, 1, 2],
    'global_batch_size': [4, 4, 6, 12],
    'tuner_type': ['full', 'full', 'lora'],
}


def draw(seed):
    """Mostly with as many ranks as the sizes ask for, so that the later rules are reached too."""
    rng = random.Random(seed)
    while True:
        flags = {name: rng.choice(values) for name, values in _CHOICES.items()}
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


def test_some_layouts(sft, tiny, tmp_path):
    assert {agreed_verdict(seed, sft, tiny, tmp_path) for seed in range(QUICK)} == {True, False}


@pytest.mark.long
@pytest.mark.parametrize('seed', range(QUICK, ALL))
def test_many_layouts(sft, tiny, tmp_path, seed):
    print('runs' if agreed_verdict(seed, sft, tiny, tmp_path) else 'refused')
