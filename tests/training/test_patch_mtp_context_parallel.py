"""The MTP gradients are the same with and without context parallelism."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.releases import needs_fault
from tests.harness.tensors import worst_difference
from tests.harness.training import train, without
from tests.matrix.gradients import capture_first_gradients

pytestmark = needs_fault('mtp-context-parallel')

OFF = without('mtp-context-parallel')


@pytest.mark.parametrize('method, padding_free', [('sft', False), ('dpo', True)])
def test_the_gradient_does_not_depend_on_the_cut(bench, tmp_path, method, padding_free):
    """Use a dense model with a seeded MTP layer, because megatron-core 0.16 cannot shard Qwen3.5's sequences."""
    flags = {**bench.job_flags('dense', method, 'full'), 'mtp_num_layers': 1, 'train_iters': 1}

    def gradients(name, shards, env=None):
        layout = {**flags, 'context_parallel_size': shards, 'padding_free': padding_free}
        return train(layout, tmp_path / name, capture_first_gradients, ranks=shards, env=env).job.succeeded().results[0]

    expected = gradients('one-rank', 1)
    assert worst_difference(gradients('unpatched', 2, OFF), expected)[0] > 1e-2
    assert worst_difference(gradients('patched', 2), expected)[0] < 1e-4
    assert 'mtp-context-parallel' in flagged(tmp_path / 'unpatched')
    assert 'mtp-context-parallel' not in flagged(tmp_path / 'patched')
