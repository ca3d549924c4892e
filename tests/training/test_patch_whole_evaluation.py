"""Each evaluation scores every validation sample exactly once."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_guard.training.evaluation_batches import assign_samples
from tests.harness import datasets, long
from tests.harness.auditing import flagged
from tests.harness.methods import LAYOUTS, RERANKER_TOKENS, method_job, ranks_for
from tests.harness.reference import reference_history
from tests.harness.saved_forms import evaluations
from tests.harness.training import PRECOMPUTED, train, without

OFF = without('whole-evaluation')
FROZEN = {'lr': 0, 'train_iters': 3, 'eval_steps': 1, 'save_safetensors': False}
VIRTUAL = {'pipeline_model_parallel_size': 2, 'virtual_pipeline_model_parallel_size': 2}


def validated_on_first_samples(flags, count, folder):
    """Return the job with its first `count` samples as the validation set, and their loss in transformers."""
    lines = flags['dataset'].read_text().splitlines()[:count]
    path = datasets.write_jsonl(folder / f'first-{count}.jsonl', map(json.loads, lines))
    once = {**flags, 'dataset': path, 'train_iters': 1, 'global_batch_size': count, 'micro_batch_size': 1}
    return {**flags, **FROZEN, 'val_dataset': path}, pytest.approx(reference_history(once)['loss'][0], rel=1e-5)


def test_frozen_weights_get_the_loss_of_transformers_each_time(sft, tmp_path):
    flags, expected = validated_on_first_samples(sft, 10, tmp_path)
    assert len(set(evaluations(train(flags, tmp_path / 'unpatched', env=OFF)))) == 3
    assert evaluations(train(flags, tmp_path / 'patched', ranks=2)) == [expected] * 3
    assert 'whole-evaluation' in flagged(tmp_path / 'unpatched')
    assert 'whole-evaluation' not in flagged(tmp_path / 'patched')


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
    flags, expected = validated_on_first_samples(sft, count, tmp_path)
    assert evaluations(train({**flags, **changes}, tmp_path, ranks=ranks)) == [expected] * 3


def test_eval_iters_is_a_limit(sft, tmp_path):
    flags, expected = validated_on_first_samples(sft, 4, tmp_path)
    assert evaluations(train({**flags, 'val_dataset': sft['dataset'], 'eval_iters': 1}, tmp_path)) == [expected] * 3


@pytest.mark.parametrize(
    'name, layout', [('rm', 'dp2'), long('classes', 'dp2'), long('listwise_reranker', 'dp2'), long('regression', 'pp2')]
)
def test_a_mean_over_samples_weights_each_sample_equally(sft, tmp_path, name, layout):
    flags, expected = validated_on_first_samples(method_job(name, sft, tmp_path), 5, tmp_path)
    run = train({**flags, **LAYOUTS[layout]}, tmp_path, ranks=ranks_for(layout), env=RERANKER_TOKENS)
    assert evaluations(run) == [expected] * 3


@pytest.mark.long
@pytest.mark.parametrize('env', [None, PRECOMPUTED], ids=['live', 'precomputed'])
def test_dpo_scores_the_same_on_one_rank_and_two(dpo, tmp_path, env):
    flags = {**validated_on_first_samples(dpo, 5, tmp_path)[0], 'lr': 1e-3, 'adam_eps': 1e-3}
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
def test_each_sample_is_assigned_once(num_samples, micro_batch_size, num_ranks, no_filler):
    assigned = []
    for batches in assign_samples(num_samples, micro_batch_size, num_ranks, no_filler=no_filler):
        assert len(batches) == num_ranks
        has_samples = [bool(batch) for batch in batches]
        assert has_samples == sorted(has_samples, reverse=True)  # Only the last ranks run a filler.
        if no_filler and num_samples >= num_ranks:
            assert all(has_samples)
        else:
            assert max(map(len, batches)) <= micro_batch_size
        for batch in batches:
            assigned.extend(batch)
    assert assigned == list(range(num_samples))


def count_scored_micro_batches():
    from swift.metrics.reranker import RerankerMetrics

    update = RerankerMetrics.update
    calls = []

    def count_and_update(self, *scores):
        calls.append(1)
        return update(self, *scores)

    RerankerMetrics.update = count_and_update
    return lambda: len(calls)


def test_a_filler_batch_does_not_reach_a_rerankers_metrics(sft, tmp_path):
    flags = {**method_job('pointwise_reranker', sft, tmp_path), 'train_iters': 1, 'global_batch_size': 8}
    flags['val_dataset'] = f'{flags["dataset"]}#2'  # one micro-batch of the four in a global batch
    run = train(flags, tmp_path / 'out', count_scored_micro_batches, env=RERANKER_TOKENS)
    assert run.job.succeeded().results == [1]
