import pytest

from tests.harness.releases import needs_fault
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.gradients import capture_first_gradients

pytestmark = needs_fault('mtp-refusal')
MTP = {'mtp_num_layers': 1, 'megatron_extra_kwargs': '{"mtp_allow_random_init": true}', 'train_iters': 1}


@pytest.fixture
def run(bench, tmp_path):
    def on_shards(shards, padding_free, env=None):
        flags = {**bench.job_flags('dense', 'sft', 'full'), **MTP}
        flags.update(context_parallel_size=shards, padding_free=padding_free)
        return train(flags, tmp_path / f'{shards}-{bool(env)}', capture_first_gradients, ranks=shards, env=env).job

    return on_shards


def error_between(split, whole):
    return worst_difference(split.succeeded().results[0], whole.succeeded().results[0])[0]


def test_a_job_that_would_get_wrong_gradients_is_refused(run):
    assert error_between(run(2, False, without('mtp-refusal')), run(1, False)) > 0.1
    assert 'would give this job wrong MTP gradients. Leave out one of the two flags' in run(2, False).errors[0]


def test_a_job_that_trains_correctly_is_not(run):
    assert error_between(run(2, True), run(1, True)) < 1e-4
