"""Under FSDP, a weight that only one rank holds gets the right gradient."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.real_te import NEW_TE
from tests.harness.reference import assert_matches, reference_history
from tests.harness.releases import needs_fault, needs_flag
from tests.harness.training import FSDP, without
from tests.matrix.configurations import Configuration

pytestmark = [needs_flag('use_megatron_fsdp'), needs_fault('fsdp-lone-shard')]


@pytest.mark.parametrize('layout', [Configuration(), Configuration('moe', dp=2, ep=2)], ids=str)
def test_weights_that_one_rank_holds_get_each_micro_batch_once(bench, backend, tmp_path, layout):
    flags = {**bench.flags(layout), **FSDP}
    train = backend(NEW_TE).train
    expected = reference_history(bench.job_flags(*layout[:3]))
    unpatched = train(flags, tmp_path / 'unpatched', ranks=layout.ranks, env=without('fsdp-lone-shard'))
    assert unpatched.losses[0] == pytest.approx(expected['loss'][0], rel=1e-4)
    assert unpatched.metric('grad_norm')[0] != pytest.approx(expected['grad_norm'][0], rel=1e-3)
    assert 'fsdp-lone-shard' in flagged(unpatched)

    patched = train(flags, tmp_path / 'patched', ranks=layout.ranks)
    assert_matches(patched, expected)
    assert 'fsdp-lone-shard' not in flagged(patched)


@pytest.mark.long
def test_a_single_micro_batch_is_not_doubled(sft, backend, tmp_path):
    plain = {**sft, 'train_iters': 1, 'micro_batch_size': sft['global_batch_size']}
    expected = reference_history(plain)
    train = backend(NEW_TE).train
    unpatched = train({**plain, **FSDP}, tmp_path / 'unpatched', env=without('fsdp-lone-shard'))
    assert unpatched.metric('grad_norm')[0] == pytest.approx(2 * expected['grad_norm'][0], rel=1e-4)
    assert 'one micro-batch' in flagged(unpatched)['fsdp-lone-shard']

    patched = train({**plain, **FSDP}, tmp_path / 'patched')
    assert_matches(patched, expected)
    assert 'fsdp-lone-shard' not in flagged(patched)


def test_a_strategy_that_does_not_shard_gradients_gets_a_warning(sft, backend, tmp_path):
    flags = {**sft, **FSDP, 'data_parallel_sharding_strategy': 'optim', 'train_iters': 1}
    run = backend(NEW_TE).train(flags, tmp_path)
    assert 'wrong gradients with --data_parallel_sharding_strategy optim' in run.job.output
    assert 'the strategy optim' in flagged(run)['fsdp-lone-shard']
