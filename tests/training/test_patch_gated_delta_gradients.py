"""Qwen3.5's linear attention gets the right gradients under tensor parallelism."""

import pytest

from swift_guard.patching import Versions
from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.real_te import NEW_TE
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import FSDP, without
from tests.matrix.configurations import Configuration


@pytest.mark.parametrize(
    'layout, wrong',
    [
        (Configuration('hybrid-dense', tp=2, sp=True), 'input_layernorm'),
        long(Configuration('hybrid-dense', tuner='lora', tp=2, sp=True), 'linear_attn'),
        (Configuration('hybrid-dense', tp=2), 'linear_attn.norm'),
    ],
    ids=str,
)
def test_each_gradient_is_summed_once(bench, layout, wrong):
    unpatched = bench.faults(layout, without('gated-delta-gradients'))
    fixed_upstream = Versions('mcore-bridge', '1.8') if layout.sp else Versions('megatron-core', '0.21')
    if fixed_upstream.match():
        assert not unpatched
    else:
        error, name = unpatched['gradients']
        assert wrong in name
        assert error > 0.3
    assert not bench.faults(layout)

    unpatched_folder = bench.folder(layout, without('gated-delta-gradients'))
    assert ('gated-delta-gradients' in flagged(unpatched_folder)) == bool(unpatched)
    assert 'gated-delta-gradients' not in flagged(bench.folder(layout))


def never_save():
    """Skip the saves, because upstream cannot save this model under FSDP."""
    from swift.megatron.trainers.base import BaseMegatronTrainer

    BaseMegatronTrainer.save_checkpoint = lambda trainer: None


@pytest.mark.skipif(not Versions('megatron-core', '0.19', '0.20').match(), reason="FSDP cannot shard Qwen3.5's layers")
def test_under_fsdp(bench, backend, tmp_path):
    layout = Configuration('hybrid-dense', tp=2)
    run = backend(NEW_TE).train({**bench.flags(layout), **FSDP}, tmp_path, never_save, ranks=2)
    assert_matches(run, reference_history(bench.job_flags(*layout[:3])))
