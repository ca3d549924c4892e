"""Whole jobs on a GPU, against transformers on the CPU."""

from importlib.util import find_spec

import pytest

from tests.harness.nodes import Nodes
from tests.harness.reference import reference_history
from tests.harness.training import BF16, argv, logged_steps

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.skipif(not find_spec('mcore_bridge'), reason='swift-guard and its dependencies are not installed'),
]


def losses(flags, output_dir, kernels):
    command = ['megatron', 'rlhf' if 'rlhf_type' in flags else 'sft', *argv({**flags, 'output_dir': output_dir})]
    Nodes(command, env={'SWIFT_GUARD_KERNELS': kernels}).wait().succeeded()
    return [step['loss'] for step in logged_steps(output_dir)]


@pytest.mark.parametrize('job', ['sft', 'dpo', 'vision_sft'])
def test_portable_kernels(request, tmp_path, job):
    flags = request.getfixturevalue(job)
    assert losses(flags, tmp_path, 'torch') == pytest.approx(reference_history(flags)['loss'], rel=1e-3)


def test_native_kernels(sft, tmp_path):
    pytest.importorskip('transformer_engine.pytorch')
    assert losses({**sft, **BF16}, tmp_path, 'native') == pytest.approx(reference_history(sft)['loss'], rel=2e-2)
