"""The gradient norm counts the experts of every tensor-parallel rank."""

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.backends import PORTABLE
from tests.harness.real_te import NEW_TE, OLD_TE
from tests.harness.training import has_fault, without
from tests.matrix.configurations import Configuration

EP2 = Configuration('moe', tp=2, sp=True, ep=2)


@pytest.mark.parametrize(
    'layout, kernels',
    [
        (EP2, NEW_TE),
        long(EP2._replace(ep=1, etp=2), NEW_TE),
        long(EP2._replace(tuner='lora', optimizer='plain'), PORTABLE),
    ],
    ids=str,
)
def test_the_norm_counts_the_experts_of_every_rank(bench, layout, kernels):
    unpatched = bench.faults(layout, without('expert-grad-norm'), kernels)
    assert ('grad_norm' in unpatched) == has_fault('expert-gradients')  # megatron-core 0.19 marks the experts itself
    assert 'gradients' not in unpatched
    assert not bench.faults(layout, kernels=kernels)

    unpatched_folder = bench.folder(layout, without('expert-grad-norm'), kernels)
    assert ('expert-grad-norm' in flagged(unpatched_folder)) == ('grad_norm' in unpatched)
    assert 'expert-grad-norm' not in flagged(bench.folder(layout, kernels=kernels))


@pytest.mark.long
def test_an_old_transformer_engine_marks_the_experts_itself(bench):
    off = without('expert-grad-norm')
    assert not bench.faults(EP2, off, OLD_TE)
    assert 'expert-grad-norm' not in flagged(bench.folder(EP2, off, OLD_TE))
