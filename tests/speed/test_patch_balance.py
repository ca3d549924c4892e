"""Balancing evens out the ranks' work, and keeps the samples, gradients and logs of each step."""

import itertools

import pytest

from tests.harness import datasets, long
from tests.harness.micro_batches import record_micro_batches, record_repeats, recorded_micro_batches
from tests.harness.tensors import worst_difference
from tests.harness.training import BALANCED, LEAN, PRECOMPUTED, SHARED, logged_steps, resume_flags, train, without
from tests.matrix.configurations import Configuration
from tests.matrix.gradients import capture_first_gradients

OFF = {**BALANCED, **without('balance')}
LARGE_BUDGET = {**BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 400}
# A logged metric with one of these words in its name may differ between two equal runs.
PERFORMANCE_WORDS = ('time', 'speed', 'memory', 'iteration', 'second', 'padding', 'flops', 'eta', 'repeated')


@pytest.fixture(scope='module')
def ragged(tmp_path_factory):
    """Return flags for 37 samples of uneven lengths, so that steps straddle epochs and some samples are left over."""
    path = tmp_path_factory.mktemp('ragged') / 'rows.jsonl'
    dataset = datasets.write_jsonl(path, datasets.with_ragged_answers(datasets.chat_rows(37)))
    return {'dataset': dataset, 'global_batch_size': 16, 'micro_batch_size': 1, 'train_dataloader_shuffle': True}


def micro_batches(step):
    return list(itertools.chain.from_iterable(step))


def sequences(step):
    return sorted(itertools.chain.from_iterable(micro_batches(step)))


def tokens(batches):
    return sum(length for length, _ in itertools.chain.from_iterable(batches))


def imbalance(steps):
    """Add up the difference in tokens between the two ranks."""
    return sum(abs(tokens(first_rank) - tokens(second_rank)) for first_rank, second_rank in steps)


def largest_micro_batch(steps):
    batches = itertools.chain.from_iterable(map(micro_batches, steps))
    return max(tokens([batch]) for batch in batches)


def without_performance_metrics(logged):
    return {name: value for name, value in logged.items() if not any(word in name for word in PERFORMANCE_WORDS)}


def assert_same_logs(run, other_run, rel=1e-4):
    for logged, other_logged in zip(logged_steps(run.output_dir), logged_steps(other_run.output_dir), strict=True):
        assert list(logged) == list(other_logged)
        expected = without_performance_metrics(other_logged)
        assert without_performance_metrics(logged) == pytest.approx(expected, rel=rel, abs=2e-5)


def test_ranks_get_even_work_from_the_same_samples(sft, ragged, tmp_path):
    flags = {**sft, **ragged, 'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'}
    unbalanced = train(flags, tmp_path / 'a', record_micro_batches, ranks=2, env=OFF)
    balanced = train(flags, tmp_path / 'b', record_micro_batches, ranks=2, env=BALANCED)
    unbalanced.job.succeeded()
    balanced.job.succeeded()
    assert_same_logs(unbalanced, balanced)

    unbalanced_steps = recorded_micro_batches(unbalanced.output_dir)
    balanced_steps = recorded_micro_batches(balanced.output_dir)
    assert list(map(sequences, balanced_steps)) == list(map(sequences, unbalanced_steps))
    assert imbalance(balanced_steps) < imbalance(unbalanced_steps) / 3
    assert largest_micro_batch(balanced_steps) <= largest_micro_batch(unbalanced_steps)
    assert all(len(step[0]) < 8 for step in balanced_steps)


MEAN_OF_MEANS = {'calculate_per_token_loss': False}
RPO = {'rpo_alpha': 0.5}
EVERY_TOKEN = {'loss_scale': 'all'}  # MTP then has fewer tokens than the main head
GROUPED = {'group_by_length': True, 'train_dataloader_shuffle': True}
CHANNELS = {'enable_channel_loss': True, 'enable_dft_loss': True}


@pytest.mark.parametrize(
    'layout, changes, options',
    [
        (Configuration(method='dpo', dp=2, batching='padded'), RPO, {}),
        (Configuration('hybrid-mtp', pp='virtual'), {**MEAN_OF_MEANS, **EVERY_TOKEN}, LEAN),
        long(Configuration('hybrid-mtp', dp=2, ep=2), EVERY_TOKEN, {}),
        long(Configuration('hybrid-mtp', 'dpo', 'lora', dp=2), {**RPO, 'micro_batch_size': 2}, {}),
        long(Configuration(method='dpo', cp=2, dp=2), {**RPO, 'loss_type': 'ipo'}, {**LEAN, **PRECOMPUTED}),
        long(Configuration(method='dpo', tuner='lora', pp='even'), {}, PRECOMPUTED),
        long(Configuration(cp=2, dp=2), MEAN_OF_MEANS, {}),
        long(Configuration(cp=2, batching='padded'), MEAN_OF_MEANS, {}),
        long(Configuration(cp=2), {'mtp_num_layers': 1, **EVERY_TOKEN}, {}),
        long(Configuration(dp=2, tp=2, sp=True, batching='padded'), {**GROUPED, **MEAN_OF_MEANS}, {}),
        long(Configuration(dp=2), {**CHANNELS, **MEAN_OF_MEANS, 'data_sharding': True}, {}),
    ],
    ids=str,
)
def test_gradients_and_logs_equal_those_without_balancing(ragged_bench, tmp_path, layout, changes, options):
    flags = {**ragged_bench.flags(layout), 'train_iters': 3, 'logging_steps': 3, **changes}
    setups = (capture_first_gradients, record_micro_batches)
    unbalanced = train(flags, tmp_path / 'unbalanced', *setups, ranks=layout.ranks, env=OFF)
    balanced = train(flags, tmp_path / 'balanced', *setups, ranks=layout.ranks, env={**LARGE_BUDGET, **options})
    assert worst_difference(balanced.job.succeeded().results[0], unbalanced.job.succeeded().results[0])[0] < 1e-4

    # Under context parallelism, upstream logs MTP's loss as a mean over shards, which depends on the split.
    logs_mean_over_shards = layout.cp > 1 and flags['mtp_num_layers']
    assert_same_logs(balanced, unbalanced, rel=1e-2 if logs_mean_over_shards else 1e-4)

    balanced_step = recorded_micro_batches(balanced.output_dir)[0]
    unbalanced_step = recorded_micro_batches(unbalanced.output_dir)[0]
    assert balanced_step != unbalanced_step
    assert sequences(balanced_step) == sequences(unbalanced_step)


@pytest.mark.long
def test_a_resume_is_exact_and_may_switch_balancing_on_or_off(resumable, ragged, tmp_path):
    flags = {**resumable, **ragged}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2, env=BALANCED)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    assert train(resume, tmp_path / 'on', ranks=2, env=BALANCED).losses == uninterrupted.losses[2:]
    assert train(resume, tmp_path / 'off', ranks=2).losses == pytest.approx(uninterrupted.losses[2:], rel=1e-4)
    automatic = {'SWIFT_GUARD_RESUME': 'auto'}
    unbalanced = train(flags, tmp_path / 'auto', ranks=2, env=automatic)
    for later in (4, 5):
        unbalanced.checkpoint(later).rename(tmp_path / f'gone-{later}')
    switched = train(flags, tmp_path / 'auto', ranks=2, env={**automatic, **BALANCED})
    assert 'Steps are balanced' in switched.job.output
    assert switched.losses[5:] == pytest.approx(uninterrupted.losses[2:], rel=1e-4)


@pytest.fixture(scope='module')
def two_system_prompts(tmp_path_factory):
    """Return flags for samples that alternate between two long system prompts."""
    rows = datasets.with_ragged_answers(datasets.chat_rows(32), longest=30)
    for index, row in enumerate(rows):
        row['messages'].insert(0, {'role': 'system', 'content': 'ab'[index % 2] * 150})
    dataset = datasets.write_jsonl(tmp_path_factory.mktemp('system') / 'rows.jsonl', rows)
    return {
        'dataset': dataset,
        'max_length': 512,
        'global_batch_size': 16,
        'micro_batch_size': 4,
        'train_dataloader_shuffle': True,
        'train_iters': 4,
    }


def distinct_tokens(run):
    """List the distinct tokens of each micro-batch that `record_repeats` has seen."""
    steps = itertools.chain.from_iterable(run.job.succeeded().results)
    return [tokens - repeated for tokens, repeated in itertools.chain.from_iterable(steps)]


@pytest.mark.long
def test_shared_prefixes_stay_together_and_a_resume_has_the_same_plans(resumable, two_system_prompts, tmp_path):
    flags = {**resumable, **two_system_prompts}
    unbalanced = train(flags, tmp_path / 'unbalanced', record_repeats, ranks=2, env=SHARED)
    balanced = train(flags, tmp_path / 'balanced', record_repeats, ranks=2, env=BALANCED | SHARED)
    assert sum(distinct_tokens(balanced)) < 0.85 * sum(distinct_tokens(unbalanced))
    assert max(distinct_tokens(balanced)) <= max(distinct_tokens(unbalanced))
    assert_same_logs(balanced, unbalanced)

    resumed = train(
        resume_flags(flags, balanced.checkpoint(2)),
        tmp_path / 'resumed',
        record_repeats,
        ranks=2,
        env=BALANCED | SHARED,
    )
    assert resumed.job.succeeded().results == [steps[2:] for steps in balanced.job.results]
    assert resumed.losses == balanced.losses[2:]


@pytest.mark.long
def test_pairs_keep_their_distinct_tokens_within_the_peak_without_balancing(dpo, tmp_path):
    rows = datasets.preference_rows(16)
    rows[0]['messages'][0]['content'] = 'a' * 400
    rows = rows[:1] + datasets.with_ragged_answers(rows[1:], median=60)
    dataset = datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)
    flags = {**dpo, 'dataset': dataset, 'max_length': 512, 'global_batch_size': 16, 'micro_batch_size': 1}
    flags['train_iters'] = 1
    by_all_tokens = train(flags, tmp_path / 'all', record_repeats, env=BALANCED)
    by_distinct_tokens = train(flags, tmp_path / 'distinct', record_repeats, env=BALANCED | SHARED)
    tokens, repeated = max(by_distinct_tokens.job.succeeded().results[0][0], key=lambda counts: counts[1])
    assert max(distinct_tokens(by_distinct_tokens)) == tokens - repeated
    assert max(distinct_tokens(by_all_tokens)) > tokens - repeated


@pytest.mark.long
def test_without_stored_tokens_all_tokens_count(sft, two_system_prompts, tmp_path):
    flags = {**sft, **two_system_prompts, 'train_iters': 1}
    not_sharing = train(flags, tmp_path / 'a', record_repeats, env=BALANCED)
    not_stored = train(flags, tmp_path / 'b', record_repeats, env=BALANCED | SHARED | without('tokenise-once'))
    assert distinct_tokens(not_stored) == distinct_tokens(not_sharing)
    assert not_stored.job.output.count('Balancing counts repeated prefixes like any other tokens') == 1
    assert 'repeated prefixes' not in not_sharing.job.output


@pytest.mark.long
def test_an_auxiliary_loss_is_mentioned_and_logged_on_the_original_scale(ragged_bench, tmp_path):
    flags = {**ragged_bench.flags(Configuration('moe')), 'moe_aux_loss_coeff': 1e-3, 'micro_batch_size': 1}
    unbalanced = train(flags, tmp_path / 'unbalanced')
    balanced = train(flags, tmp_path / 'balanced', env=LARGE_BUDGET)
    assert 'With an auxiliary loss, the results depend on which samples share a micro-batch' in balanced.job.output
    assert balanced.metric('load_balancing_loss') == pytest.approx(unbalanced.metric('load_balancing_loss'), rel=0.2)


def replace_the_loss():
    """Act as a plugin whose loss depends on the other samples of the micro-batch."""
    from swift.megatron.trainers import MegatronTrainer

    loss_func = MegatronTrainer.loss_func

    def normalised_loss(self, losses, **inputs):
        return loss_func(self, losses / losses.mean().detach(), **inputs)

    MegatronTrainer.loss_func = normalised_loss


@pytest.mark.parametrize(
    'changes, setups, reason',
    [
        ({}, [replace_the_loss], 'the code in /'),
        long({'streaming': True}, [], 'with --streaming true, the lengths of the samples are not known'),
        long({'lazy_tokenize': True}, [], 'the samples have no stored lengths'),
        long({'packing': True, 'micro_batch_size': 1}, [], 'with --packing true, all micro-batches already have'),
    ],
    ids=['plugin', 'stream', 'lazy', 'packing'],
)
def test_a_job_that_cannot_be_balanced_gets_one_warning(sft, tmp_path, changes, setups, reason):
    flags = {**sft, 'train_iters': 2, **changes}
    unbalanced = train(flags, tmp_path / 'a', *setups)
    balanced = train(flags, tmp_path / 'b', *setups, env=BALANCED)
    assert balanced.losses == unbalanced.losses
    assert balanced.job.output.count(f'SWIFT_GUARD_BALANCE has no effect: {reason}') == 1


@pytest.mark.long
@pytest.mark.parametrize('changes', [{'truncation_strategy': 'split', 'max_length': 48}, {'split_dataset_ratio': 0.2}])
def test_split_texts_and_a_validation_set(sft, ragged, tmp_path, changes):
    flags = {**sft, **ragged, **changes, **EVERY_TOKEN, 'use_chat_template': False, 'eval_steps': 2}
    unbalanced = train(flags, tmp_path / 'unbalanced')
    balanced = train(flags, tmp_path / 'balanced', env=BALANCED)
    assert 'Steps are balanced' in balanced.job.succeeded().output
    assert_same_logs(balanced, unbalanced)
