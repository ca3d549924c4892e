"""mtp-refusal: multi-token prediction under context parallelism is refused only where its gradients are wrong."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.releases import needs_fault
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.gradients import capture_first_gradients

pytestmark = needs_fault('mtp-refusal')
MTP = {'mtp_num_layers': 1, 'megatron_extra_kwargs': '{"mtp_allow_random_init": true}', 'train_iters': 1}


@pytest.fixture
def run(bench, tmp_path):
    """Return a function that runs one MTP step on `cp_size` ranks, and captures its gradients."""

    def train_one_step(cp_size, padding_free, env=None):
        flags = {**bench.job_flags('dense', 'sft', 'full'), **MTP}
        flags.update(context_parallel_size=cp_size, padding_free=padding_free)
        return train(flags, tmp_path / f'{cp_size}-{bool(env)}', capture_first_gradients, ranks=cp_size, env=env).job

    return train_one_step


def gradient_error(split, one_rank):
    return worst_difference(split.succeeded().results[0], one_rank.succeeded().results[0])[0]


def test_a_job_that_would_get_wrong_gradients_is_refused(run, tmp_path):
    assert gradient_error(run(2, padding_free=False, env=without('mtp-refusal')), run(1, padding_free=False)) > 0.1
    assert 'mtp-refusal' in flagged(tmp_path / '2-True')

    error = run(2, padding_free=False).errors[0]
    assert 'would give this job wrong MTP gradients. Leave out one of the two flags' in error


def test_a_job_that_trains_correctly_is_not_refused(run, tmp_path):
    assert gradient_error(run(2, padding_free=True), run(1, padding_free=True)) < 1e-4
    assert 'mtp-refusal' not in flagged(tmp_path / '2-False')
