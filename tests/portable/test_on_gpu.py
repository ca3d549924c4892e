"""Complete jobs on a GPU give the same results as transformers on the CPU."""

import json
from importlib.util import find_spec

import pytest

from tests.harness.nodes import Nodes
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import (
    BALANCED,
    BF16,
    LEAN,
    OFFLOAD,
    ON_GPU,
    PRECOMPUTED,
    RESUMABLE,
    argv,
    logged_steps,
    resume_flags,
    train,
    without,
)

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


@pytest.mark.parametrize('env', [{}, LEAN], ids=['unpatched-head', 'lean-head'])
def test_the_reported_flags_that_fit_one_gpu(vision_sft, tmp_path, env):
    fusions = dict.fromkeys(('moe_permute_fusion', 'moe_shared_expert_overlap', 'cross_entropy_loss_fusion'), True)
    recompute = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
    flags = {**vision_sft, **BF16, **OFFLOAD, **fusions, **recompute, 'use_precision_aware_optimizer': True}
    run = train({**flags, 'mtp_num_layers': 1}, tmp_path, env={**ON_GPU, **env})
    assert run.losses == pytest.approx(reference_history(vision_sft)['loss'], rel=2e-2)
    assert run.record['device'] == 'cuda'


@pytest.mark.parametrize('changes', [{}, {'tuner_type': 'lora'}], ids=['full', 'lora'])
def test_resume(resumable, tmp_path, changes):
    flags = {**resumable, **changes}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', env=ON_GPU)
    resumed = train(resume_flags(flags, uninterrupted.checkpoint(2)), tmp_path / 'resumed', env=ON_GPU)
    assert resumed.losses == pytest.approx(uninterrupted.losses[2:], rel=1e-4)


def test_the_offload_fault_and_its_fix(resumable, tmp_path):
    flags = {**resumable, **BF16, **OFFLOAD}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', env=ON_GPU)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    expected = pytest.approx(uninterrupted.losses[2:], abs=2e-3)
    assert train(resume, tmp_path / 'patched', env=ON_GPU).losses == expected
    unpatched = train(
        resume, tmp_path / 'unpatched', env={**ON_GPU, **without('offload-checkpoint', 'resume-adam-step')}
    )
    assert any(unpatched.job.exit_codes) or unpatched.losses != expected


@pytest.mark.parametrize('job', ['sft', 'dpo'])
def test_chunked_cross_entropy_and_the_precomputed_reference(request, tmp_path, job):
    flags = request.getfixturevalue(job)
    run = train(flags, tmp_path, env={**ON_GPU, **LEAN, **PRECOMPUTED})
    assert_matches(run, reference_history(flags))
    assert 'LEAN_HEAD has no effect' not in run.job.output
    expected_files = 1 if job == 'dpo' else 0
    assert len(list(tmp_path.glob('reference_logps-*'))) == expected_files


@pytest.mark.parametrize('padding_free', [True, False])
def test_balanced_steps_and_their_times(dpo, tmp_path, padding_free):
    flags = {**dpo, 'rpo_alpha': 0.5, 'padding_free': padding_free}
    unpatched = train(flags, tmp_path / 'unpatched', env={**ON_GPU, **without('all')})
    run = train(flags, tmp_path / 'balanced', env={**ON_GPU, **BALANCED, 'SWIFT_GUARD_BALANCE_TOKENS': 2000})
    assert run.losses == pytest.approx(unpatched.losses, rel=1e-3)
    assert json.loads((run.output_dir / 'swift_guard_ranks.json').read_text())['work_seconds'][0] > 0


@pytest.mark.parametrize('kernels', ['torch', 'native'])
def test_verify_on_every_gpu_of_the_node(sft, tiny, tmp_path, kernels):
    import torch

    if kernels == 'native':
        pytest.importorskip('transformer_engine.pytorch')
    ranks = 2 ** (torch.cuda.device_count().bit_length() - 1)  # the GPU count, rounded down to a power of two
    flags = {**sft, **tiny('qwen3_moe'), **BF16, **RESUMABLE, 'output_dir': tmp_path, 'global_batch_size': 4 * ranks}
    command = ['megatron', 'sft', *argv({**flags, 'expert_model_parallel_size': min(ranks, 8)})]
    nodes = Nodes(command, ranks=ranks, env={'SWIFT_GUARD_KERNELS': kernels, 'SWIFT_GUARD_MODE': 'verify'})
    assert 'The job trains the same model as one rank' in nodes.wait(900).succeeded().output
