"""`plan` accepts exactly the layouts that the trainer can run."""

import random

import pytest

from swift_guard.preflight.job import CP, EP, ETP, FIRST, PP, TP, VPP
from tests.harness import ROOT
from tests.harness.checking import report
from tests.harness.ranks import Job
from tests.harness.training import megatron_main

# Each seed gives one random layout. The first few seeds have fewer ranks.
QUICK_SEEDS = 8
ALL_SEEDS = 120
# For each flag, its usual values and its unusual values.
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


def random_layout(seed):
    """Return a model family, a number of ranks and the flags of a layout.

    Few values are unusual, so about half of the layouts are valid, and the others break only a few rules at once.
    """
    rng = random.Random(seed)
    max_ranks = 4 if seed < QUICK_SEEDS else 6
    while True:
        flags = {}
        for name, (usual, unusual) in _CHOICES.items():
            flags[name] = rng.choice(unusual if rng.random() < 0.15 else usual)
        replicas = rng.choice([1, 1, 2])
        ranks = (flags[TP] or 1) * (flags[PP] or 1) * (flags[CP] or 1) * replicas
        if rng.random() < 0.05:
            ranks += 1  # a number that the layout does not divide
        if 1 < ranks <= max_ranks:
            break

    family = rng.choice(['qwen3', 'llama', 'qwen3_moe', 'qwen3_5_moe'])
    uses_mtp = family == 'qwen3_5_moe' and rng.random() < 0.5
    return family, ranks, {**flags, 'mtp_num_layers': 1 if uses_mtp else None}


def trains_as_planned(seed, sft, tiny, folder):
    """Check that `plan` accepts a random layout exactly if it trains. Return whether it trains."""
    family, ranks, layout = random_layout(seed)
    flags = {**sft, **tiny(family), **layout, 'train_iters': 1, 'output_dir': folder / str(seed), 'merge_lora': False}
    flags['external_plugins'] = ROOT / 'tests/harness/vision_plugin.py'
    job = Job(megatron_main, flags, ranks=ranks).wait(grace=1)
    trains = set(job.exit_codes) == {0}

    planned = report('plan', flags, ranks=ranks)
    errors = [error[-600:] for error in job.errors if error]
    assert planned['ok'] == trains, (family, ranks, layout, planned['faults'], errors[:1])
    return trains


@pytest.mark.long
def test_some_layouts(sft, tiny, tmp_path):
    assert {trains_as_planned(seed, sft, tiny, tmp_path) for seed in range(QUICK_SEEDS)} == {True, False}


@pytest.mark.long
@pytest.mark.parametrize('seed', range(QUICK_SEEDS, ALL_SEEDS))
def test_many_layouts(sft, tiny, tmp_path, seed):
    print('runs' if trains_as_planned(seed, sft, tiny, tmp_path) else 'refused')
