"""A slow rank is named with its cause. The long cases need a free core per rank, so run them one at a time."""

import re

import pytest

from swift_guard.telemetry.reporting import summary
from tests.harness import datasets, slowing
from tests.harness.training import train, without

PP = {'pipeline_model_parallel_size': 2}
TP = {'tensor_model_parallel_size': 2}
WARNING = r'Ranks? [-\d, ]+ on .* times as slow as the others'


@pytest.fixture(scope='module')
def ragged(sft, tmp_path_factory):
    rows = datasets.with_ragged_answers(datasets.chat_rows(400), longest=200)
    dataset = datasets.write_jsonl(tmp_path_factory.mktemp('ragged') / 'rows.jsonl', rows)
    return {**sft, 'dataset': dataset, 'micro_batch_size': 1, 'train_iters': 50, 'logging_steps': 10, 'lr': 1e-5}


def named_ranks(run):
    run.job.succeeded()
    return [(slow['rank'], slow['cause']) for slow in summary.make(run.output_dir)['slow_ranks']]


def test_a_slow_rank_is_named_once(ragged, tmp_path):
    flags = {**ragged, 'global_batch_size': 2, 'train_iters': 42}
    slowed = slowing.device(0, 5)
    unpatched = train(flags, tmp_path / 'unpatched', slowed, ranks=2, env=without('slow-ranks'))
    assert not re.search(WARNING, unpatched.job.succeeded().output)
    run = train(flags, tmp_path / 'patched', slowed, ranks=2)
    assert named_ranks(run) == [(0, 'device')]
    assert len(re.findall(WARNING, run.job.output)) == 1
    assert 'The cause is the device' in run.job.output
    assert run.losses == unpatched.losses


@pytest.mark.long
@pytest.mark.parametrize(
    'changes, setup, expected',
    [
        ({}, slowing.device(1, 1.3), (1, 'device')),
        (PP, slowing.device(0, 1.3), (0, 'device')),
        (PP, slowing.device(1, 1.3), (1, 'device')),
        (TP, slowing.device(1, 1.3), (1, 'device')),
        ({}, slowing.loader(0, 0.01), (0, 'data')),
        ({**PP, 'decoder_first_pipeline_num_layers': 3}, slowing.device(0, 1), (0, 'pipeline')),
    ],
    ids=['dp', 'first-stage', 'last-stage', 'tp', 'loader', 'split'],
)
def test_each_cause_within_50_steps(ragged, tmp_path, changes, setup, expected):
    run = train({**ragged, **changes}, tmp_path, setup, ranks=2)
    assert named_ranks(run) == [expected]
    assert 1.15 <= summary.make(tmp_path)['slow_ranks'][0]['factor'] < 2.5


@pytest.mark.long
@pytest.mark.parametrize('changes, steps', [(PP, 1000), ({}, 300), (TP, 200)], ids=['pp', 'dp', 'tp'])
def test_a_healthy_run_names_no_rank(ragged, tmp_path, changes, steps):
    run = train({**ragged, **changes, 'train_iters': steps}, tmp_path, ranks=2, timeout=900)
    assert named_ranks(run) == []
    assert len(summary.make(tmp_path)['ranks']) == 2
