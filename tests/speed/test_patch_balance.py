import pytest

from tests.harness import datasets, long
from tests.harness.deals import deals_of, note_deals
from tests.harness.tensors import worst_difference
from tests.harness.training import BALANCED, LEAN, PRECOMPUTED, logged_steps, resume_flags, train, without
from tests.matrix.configurations import Configuration
from tests.matrix.gradients import capture_first_gradients

OFF = {**BALANCED, **without('balance')}
ROOMY = {**BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 400}
NOT_OF_THE_LOSS = ('time', 'speed', 'memory', 'iteration', 'second', 'padding', 'flops', 'eta')


@pytest.fixture(scope='module')
def ragged(tmp_path_factory):
    """37 rows, so that steps straddle epochs and some rows are left over."""
    path = tmp_path_factory.mktemp('ragged') / 'rows.jsonl'
    dataset = datasets.write_jsonl(path, datasets.with_ragged_answers(datasets.chat_rows(37)))
    return {'dataset': dataset, 'global_batch_size': 16, 'micro_batch_size': 1, 'train_dataloader_shuffle': True}


def sequences(step):
    return sorted(sequence for rank in step for batch in rank for sequence in batch)


def tokens(batches):
    return sum(length for batch in batches for length, _ in batch)


def assert_same_logs(balanced, stock, rel=1e-4):
    for ours, theirs in zip(logged_steps(balanced.output_dir), logged_steps(stock.output_dir), strict=True):
        assert list(ours) == list(theirs)
        names = [name for name in theirs if not any(word in name for word in NOT_OF_THE_LOSS)]
        assert {name: ours[name] for name in names} == pytest.approx(
            {name: theirs[name] for name in names}, rel=rel, abs=2e-5
        )


def test_ranks_get_even_work_from_the_same_rows(sft, ragged, tmp_path):
    flags = {**sft, **ragged, 'dataloader_num_workers': 1, 'dataloader_multiprocessing_context': 'fork'}
    runs = [train(flags, tmp_path / name, note_deals, ranks=2, env=env) for name, env in (('a', OFF), ('b', BALANCED))]
    assert_same_logs(*(run for run in runs if run.job.succeeded()))
    stock, balanced = (deals_of(run.output_dir) for run in runs)
    assert list(map(sequences, balanced)) == list(map(sequences, stock))

    def waiting(steps):
        return sum(abs(tokens(first) - tokens(second)) for first, second in steps)

    def largest(steps):
        return max(tokens([batch]) for step in steps for rank in step for batch in rank)

    assert waiting(balanced) < waiting(stock) / 3
    assert largest(balanced) <= largest(stock)
    assert all(len(step[0]) < 8 for step in balanced)


MEAN_OF_MEANS, RPO = {'calculate_per_token_loss': False}, {'rpo_alpha': 0.5}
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
def test_gradients_and_logs_equal_stocks(ragged_bench, tmp_path, layout, changes, options):
    flags = {**ragged_bench.flags(layout), 'train_iters': 3, 'logging_steps': 3, **changes}
    stock, balanced = (
        train(flags, tmp_path / name, capture_first_gradients, note_deals, ranks=layout.ranks, env=env)
        for name, env in (('stock', OFF), ('balanced', {**ROOMY, **options}))
    )
    gradients = (run.job.succeeded().results[0] for run in (balanced, stock))
    assert worst_difference(*gradients)[0] < 1e-4
    # Under CP, stock logs MTP's loss as a mean over shards.
    assert_same_logs(balanced, stock, 1e-2 if layout.cp > 1 and flags['mtp_num_layers'] else 1e-4)
    first_steps = [deals_of(run.output_dir)[0] for run in (balanced, stock)]
    assert first_steps[0] != first_steps[1]
    assert sequences(first_steps[0]) == sequences(first_steps[1])


@pytest.mark.long
def test_a_resume_is_exact_and_may_switch_it(resumable, ragged, tmp_path):
    flags = {**resumable, **ragged}
    unbroken = train(flags, tmp_path / 'unbroken', ranks=2, env=BALANCED)
    resume = resume_flags(flags, unbroken.checkpoint(2))
    assert train(resume, tmp_path / 'on', ranks=2, env=BALANCED).losses == unbroken.losses[2:]
    assert train(resume, tmp_path / 'off', ranks=2).losses == pytest.approx(unbroken.losses[2:], rel=1e-4)
    automatic = {'SWIFT_GUARD_RESUME': 'auto'}
    stock = train(flags, tmp_path / 'auto', ranks=2, env=automatic)
    for later in (4, 5):
        stock.checkpoint(later).rename(tmp_path / f'gone-{later}')
    switched = train(flags, tmp_path / 'auto', ranks=2, env={**automatic, **BALANCED})
    assert 'Steps are balanced' in switched.job.output
    assert switched.losses[5:] == pytest.approx(unbroken.losses[2:], rel=1e-4)


@pytest.mark.long
def test_an_auxiliary_loss_is_mentioned_and_logged_on_stocks_scale(ragged_bench, tmp_path):
    flags = {**ragged_bench.flags(Configuration('moe')), 'moe_aux_loss_coeff': 1e-3, 'micro_batch_size': 1}
    stock, balanced = train(flags, tmp_path / 'stock'), train(flags, tmp_path / 'balanced', env=ROOMY)
    assert "With an auxiliary loss, balanced results differ from stock's as between layouts" in balanced.job.output
    assert balanced.metric('load_balancing_loss') == pytest.approx(stock.metric('load_balancing_loss'), rel=0.2)


def own_loss():
    from swift.megatron.trainers import MegatronTrainer

    usual = MegatronTrainer.loss_func
    MegatronTrainer.loss_func = lambda self, losses, **inputs: usual(self, losses / losses.mean().detach(), **inputs)


@pytest.mark.parametrize(
    'changes, setups, reason',
    [
        ({}, [own_loss], 'the loss or the order of the rows may come from'),
        long({'streaming': True}, [], 'streamed rows have no stored lengths'),
        long({'lazy_tokenize': True}, [], 'the rows have no stored lengths'),
        long({'packing': True, 'micro_batch_size': 1}, [], 'packs are even already'),
    ],
    ids=['plugin', 'stream', 'lazy', 'packing'],
)
def test_where_it_cannot_apply_it_says_so_once(sft, tmp_path, changes, setups, reason):
    flags = {**sft, 'train_iters': 2, **changes}
    stock, balanced = train(flags, tmp_path / 'a', *setups), train(flags, tmp_path / 'b', *setups, env=BALANCED)
    assert balanced.losses == stock.losses
    assert balanced.job.output.count(f'SWIFT_GUARD_BALANCE has no effect: {reason}') == 1


@pytest.mark.long
@pytest.mark.parametrize('changes', [{'truncation_strategy': 'split', 'max_length': 48}, {'split_dataset_ratio': 0.2}])
def test_split_texts_and_a_validation_set(sft, ragged, tmp_path, changes):
    flags = {**sft, **ragged, **changes, **EVERY_TOKEN, 'use_chat_template': False, 'eval_steps': 2}
    stock, balanced = train(flags, tmp_path / 'stock'), train(flags, tmp_path / 'balanced', env=BALANCED)
    assert 'Steps are balanced' in balanced.job.succeeded().output
    assert_same_logs(balanced, stock)
