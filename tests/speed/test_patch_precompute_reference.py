"""DPO trains the same with a precomputed reference, and reuses the stored results only where they are valid."""

import re

import pytest

from tests.harness import datasets
from tests.harness.training import PRECOMPUTED, RESUMABLE, resume_flags, train, without


def count_models():
    """The rank's result is a set with, for each training step, the models that exist and their forward passes."""
    import gc

    from mcore_bridge.model import GPTModel
    from swift.megatron.trainers import MegatronDPOTrainer

    step = MegatronDPOTrainer.train_step
    forward = GPTModel.forward
    seen = set()
    calls = []

    def counted(trainer, batches):
        calls.clear()
        result = step(trainer, batches)
        gc.unfreeze()  # `get_objects` leaves out frozen objects
        models = sum(1 for value in gc.get_objects() if type(value) is GPTModel)
        seen.add((models, len(calls)))
        return result

    def counted_forward(*args, **kwargs):
        calls.append(1)
        return forward(*args, **kwargs)

    MegatronDPOTrainer.train_step = counted
    GPTModel.forward = counted_forward
    return lambda: seen


def evaluation_losses(run):
    return [float(loss) for loss in re.findall(r"'eval_loss': ([\d.]+)", run.job.output)]


def computed_and_reused(run):
    return tuple(map(int, re.search(r'(\d+) pairs computed, (\d+) reused', run.job.succeeded().output).groups()))


@pytest.fixture(scope='module')
def flags(dpo, tmp_path_factory):
    """Return a shuffled job that leaves a pair over in each epoch, and that trains into a second epoch."""
    rows = datasets.write_jsonl(tmp_path_factory.mktemp('pairs') / 'rows.jsonl', datasets.preference_rows(15))
    schedule = {'train_iters': 4, 'save_steps': 2, 'eval_steps': 2, 'split_dataset_ratio': 0.27, 'lr': 1e-3}
    return {**dpo, **RESUMABLE, **schedule, 'dataset': rows, 'train_dataloader_shuffle': True, 'rpo_alpha': 0.1}


@pytest.fixture(scope='module')
def uninterrupted(flags, tmp_path_factory):
    return train(flags, tmp_path_factory.mktemp('uninterrupted'), count_models, env=PRECOMPUTED)


def test_the_reference_is_neither_held_nor_run(flags, uninterrupted, tmp_path):
    unpatched = train(flags, tmp_path, count_models, env={**PRECOMPUTED, **without('precompute-reference')})
    for metric in ('loss', 'grad_norm'):
        assert uninterrupted.metric(metric) == pytest.approx(unpatched.metric(metric), rel=1e-4)
    assert evaluation_losses(unpatched) != []
    assert evaluation_losses(uninterrupted) == pytest.approx(evaluation_losses(unpatched), rel=1e-4)
    assert unpatched.job.results == [{(2, 4)}]
    assert uninterrupted.job.results == [{(1, 2)}]


def test_a_resume_computes_nothing_again(flags, uninterrupted, tmp_path):
    resumed = train(resume_flags(flags, uninterrupted.checkpoint(2)), tmp_path, env=PRECOMPUTED)
    assert computed_and_reused(uninterrupted) == (15, 0)
    assert computed_and_reused(resumed) == (0, 15)
    assert resumed.losses == uninterrupted.losses[2:]


def test_nothing_is_reused_for_other_data_or_another_reference(flags, uninterrupted, tiny, tmp_path):
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    rows = datasets.preference_rows(15)
    for row in rows[:3]:
        row['rejected_response'] += '!'
    edited = {**resume, 'dataset': datasets.write_jsonl(tmp_path / 'rows.jsonl', rows)}
    assert computed_and_reused(train(edited, tmp_path / 'data', env=PRECOMPUTED)) == (3, 15)
    other = {**resume, 'ref_model': tiny('qwen3', seed=1)['model']}
    assert computed_and_reused(train(other, tmp_path / 'reference', env=PRECOMPUTED)) == (15, 0)


def test_a_damaged_file_is_computed_again(flags, uninterrupted, tmp_path):
    (stored,) = uninterrupted.checkpoint(2).parent.glob('reference_logps-*.npz')
    (tmp_path / stored.name).write_bytes(stored.read_bytes()[:100])
    run = train(flags, tmp_path, env=PRECOMPUTED)
    assert run.losses == uninterrupted.losses
    assert f'Ignoring {tmp_path / stored.name}' in run.job.output


def test_a_job_that_cannot_be_precomputed_gets_a_warning(dpo, tmp_path):
    run = train({**dpo, 'streaming': True, 'train_iters': 1}, tmp_path, env=PRECOMPUTED)
    assert len(run.losses) == 1
    assert 'SWIFT_GUARD_PRECOMPUTE_REFERENCE has no effect: streamed data' in run.job.output
