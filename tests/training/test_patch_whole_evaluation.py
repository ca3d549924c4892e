import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_guard.training.rounds import deal
from tests.harness import datasets, long
from tests.harness.methods import LAYOUTS, RERANKER_TOKENS, method_job, ranks_for
from tests.harness.reference import reference_history
from tests.harness.saved_forms import evaluations
from tests.harness.training import PRECOMPUTED, train, without

OFF = without('whole-evaluation')
FROZEN = {'lr': 0, 'train_iters': 3, 'eval_steps': 1, 'save_safetensors': False}
VIRTUAL = {'pipeline_model_parallel_size': 2, 'virtual_pipeline_model_parallel_size': 2}


def on_rows(flags, count, folder):
    """The job with its first rows to validate on, and their loss in transformers."""
    lines = flags['dataset'].read_text().splitlines()[:count]
    path = datasets.write_jsonl(folder / f'first-{count}.jsonl', map(json.loads, lines))
    once = {**flags, 'dataset': path, 'train_iters': 1, 'global_batch_size': count, 'micro_batch_size': 1}
    return {**flags, **FROZEN, 'val_dataset': path}, pytest.approx(reference_history(once)['loss'][0], rel=1e-5)


def test_frozen_weights_get_transformers_loss_each_time(sft, tmp_path):
    flags, right = on_rows(sft, 10, tmp_path)
    assert len(set(evaluations(train(flags, tmp_path / 'stock', env=OFF)))) == 3
    assert evaluations(train(flags, tmp_path / 'patched', ranks=2)) == [right] * 3


@pytest.mark.parametrize(
    'count, changes, ranks',
    [
        (1, {}, 2),
        (5, {'streaming': True, 'eval_iters': 3}, 2),
        long(7, VIRTUAL, 2),
        long(7, {**VIRTUAL, 'micro_batch_size': 1, 'streaming': True, 'eval_iters': 2}, 4),
        long(7, LAYOUTS['cp2'], 4),
        long(5, {'packing': True, 'micro_batch_size': 1, 'global_batch_size': 2}, 2),
        long(5, {'packing': True, 'micro_batch_size': 1, 'streaming': True, 'eval_iters': 9}, 2),
        long(7, {'padding_free': False, 'pipeline_model_parallel_size': 2, 'dataloader_num_workers': 1}, 2),
        long(7, {'lazy_tokenize': True, 'enable_channel_loss': True, 'eval_iters': 50}, 2),
    ],
    ids=lambda value: '-'.join(value) if isinstance(value, dict) else None,
)
def test_any_size_and_layout(sft, tmp_path, count, changes, ranks):
    flags, right = on_rows(sft, count, tmp_path)
    assert evaluations(train({**flags, **changes}, tmp_path, ranks=ranks)) == [right] * 3


def test_eval_iters_is_a_limit(sft, tmp_path):
    flags, right = on_rows(sft, 4, tmp_path)
    assert evaluations(train({**flags, 'val_dataset': sft['dataset'], 'eval_iters': 1}, tmp_path)) == [right] * 3


@pytest.mark.parametrize(
    'name, layout', [('rm', 'dp2'), long('classes', 'dp2'), long('listwise_reranker', 'dp2'), long('regression', 'pp2')]
)
def test_a_mean_over_rows_weighs_each_row_alike(sft, tmp_path, name, layout):
    flags, right = on_rows(method_job(name, sft, tmp_path), 5, tmp_path)
    run = train({**flags, **LAYOUTS[layout]}, tmp_path, ranks=ranks_for(layout), env=RERANKER_TOKENS)
    assert evaluations(run) == [right] * 3


@pytest.mark.long
@pytest.mark.parametrize('env', [None, PRECOMPUTED], ids=['live', 'precomputed'])
def test_dpo_scores_alike_on_one_rank_and_two(dpo, tmp_path, env):
    flags = {**on_rows(dpo, 5, tmp_path)[0], 'lr': 1e-3, 'adam_eps': 1e-3}
    alone, two = (train(flags, tmp_path / str(ranks), ranks=ranks, env=env) for ranks in (1, 2))
    for metric in ('eval_loss', 'eval_logps/chosen'):
        assert evaluations(two, metric) == pytest.approx(evaluations(alone, metric), rel=1e-4)


@pytest.mark.long
def test_kto_leaves_the_filler_out(sft, tmp_path):
    rows = [{**row, 'label': index % 2 == 0} for index, row in enumerate(datasets.chat_rows(5))]
    path = datasets.write_jsonl(tmp_path / 'kto.jsonl', rows)
    flags = {**sft, **FROZEN, 'rlhf_type': 'kto', 'dataset': path, 'val_dataset': path, 'lr': 1e-3, 'adam_eps': 1e-3}
    alone = train(flags, tmp_path / 'alone')
    two = train({**flags, 'micro_batch_size': 1}, tmp_path / 'two', ranks=2)
    for metric in ('eval_loss', 'eval_kl', 'eval_logps/chosen'):
        assert evaluations(two, metric) == pytest.approx(evaluations(alone, metric), rel=1e-3, abs=1e-4)


@given(st.integers(1, 70), st.integers(1, 4), st.integers(1, 8), st.booleans())
def test_each_row_is_dealt_once(rows, size, ranks, no_filler):
    dealt = deal(rows, size, ranks, no_filler=no_filler)
    assert [row for each in dealt for batch in each for row in batch] == list(range(rows))
    for each in dealt:
        busy = [bool(batch) for batch in each]
        assert (len(each), busy) == (ranks, sorted(busy, reverse=True))
        assert all(busy) if no_filler and rows >= ranks else max(map(len, each)) <= size


def count_scored_micro_batches():
    from swift.metrics.reranker import RerankerMetrics

    update, calls = RerankerMetrics.update, []
    RerankerMetrics.update = lambda self, *scores: calls.append(1) or update(self, *scores)
    return lambda: len(calls)


def test_a_filler_batch_does_not_reach_a_rerankers_metrics(sft, tmp_path):
    flags = {**method_job('pointwise_reranker', sft, tmp_path), 'train_iters': 1, 'global_batch_size': 8}
    flags['val_dataset'] = f'{flags["dataset"]}#2'  # one micro-batch of the four in a global batch
    run = train(flags, tmp_path / 'out', count_scored_micro_batches, env=RERANKER_TOKENS)
    assert run.job.succeeded().results == [1]
