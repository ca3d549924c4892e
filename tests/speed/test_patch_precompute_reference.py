import re

import pytest

from tests.harness import datasets
from tests.harness.training import PRECOMPUTED, RESUMABLE, resume_flags, train, without


def count_models():
    """In each training step: the models alive, and their forward passes."""
    import gc

    from mcore_bridge.model import GPTModel
    from swift.megatron.trainers import MegatronDPOTrainer

    seen, calls, step, forward = set(), [], MegatronDPOTrainer.train_step, GPTModel.forward

    def counted(trainer, batches):
        calls.clear()
        result = step(trainer, batches)
        gc.unfreeze()  # or they are not listed
        seen.add((sum(type(each) is GPTModel for each in gc.get_objects()), len(calls)))
        return result

    MegatronDPOTrainer.train_step = counted
    GPTModel.forward = lambda *args, **kwargs: (calls.append(1), forward(*args, **kwargs))[1]
    return lambda: seen


def computed_and_reused(run):
    return tuple(map(int, re.search(r'(\d+) pairs computed, (\d+) reused', run.job.succeeded().output).groups()))


@pytest.fixture(scope='module')
def flags(dpo, tmp_path_factory):
    """Shuffled, with a row left over in each epoch, and into a second one."""
    rows = datasets.write_jsonl(tmp_path_factory.mktemp('pairs') / 'rows.jsonl', datasets.preference_rows(15))
    schedule = {'train_iters': 4, 'save_steps': 2, 'eval_steps': 2, 'split_dataset_ratio': 0.27, 'lr': 1e-3}
    return {**dpo, **RESUMABLE, **schedule, 'dataset': rows, 'train_dataloader_shuffle': True, 'rpo_alpha': 0.1}


@pytest.fixture(scope='module')
def unbroken(flags, tmp_path_factory):
    return train(flags, tmp_path_factory.mktemp('unbroken'), count_models, env=PRECOMPUTED)


def test_the_reference_is_neither_held_nor_run(flags, unbroken, tmp_path):
    stock = train(flags, tmp_path, count_models, env={**PRECOMPUTED, **without('precompute-reference')})
    for metric in ('loss', 'grad_norm'):
        assert unbroken.metric(metric) == pytest.approx(stock.metric(metric), rel=1e-4)
    evaluations = [re.findall(r"'eval_loss': ([\d.]+)", run.job.output) for run in (unbroken, stock)]
    assert list(map(float, evaluations[0])) == pytest.approx(list(map(float, evaluations[1])), rel=1e-4) != []
    assert (stock.job.results, unbroken.job.results) == ([{(2, 4)}], [{(1, 2)}])


def test_a_resume_computes_nothing_again(flags, unbroken, tmp_path):
    resumed = train(resume_flags(flags, unbroken.checkpoint(2)), tmp_path, env=PRECOMPUTED)
    assert (computed_and_reused(unbroken), computed_and_reused(resumed)) == ((15, 0), (0, 15))
    assert resumed.losses == unbroken.losses[2:]


def test_nothing_is_reused_for_other_data_or_another_reference(flags, unbroken, tiny, tmp_path):
    resume = resume_flags(flags, unbroken.checkpoint(2))
    rows = datasets.preference_rows(15)
    for row in rows[:3]:
        row['rejected_response'] += '!'
    edited = {**resume, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    assert computed_and_reused(train(edited, tmp_path / 'data', env=PRECOMPUTED)) == (3, 15)
    other = {**resume, 'ref_model': tiny('qwen3', seed=1)['model']}
    assert computed_and_reused(train(other, tmp_path / 'reference', env=PRECOMPUTED)) == (15, 0)


def test_a_damaged_file_is_computed_again(flags, unbroken, tmp_path):
    (stored,) = unbroken.checkpoint(2).parent.glob('reference_logps-*.npz')
    (tmp_path / stored.name).write_bytes(stored.read_bytes()[:100])
    run = train(flags, tmp_path, env=PRECOMPUTED)
    assert run.losses == unbroken.losses
    assert f'Ignoring {tmp_path / stored.name}' in run.job.output


def test_where_it_cannot_apply_it_says_so(dpo, tmp_path):
    run = train({**dpo, 'streaming': True, 'train_iters': 1}, tmp_path, env=PRECOMPUTED)
    assert len(run.losses) == 1
    assert 'SWIFT_GUARD_PRECOMPUTE_REFERENCE has no effect: streamed data' in run.job.output
