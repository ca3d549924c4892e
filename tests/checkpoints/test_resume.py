"""A run that is stopped and resumed repeats the losses of an uninterrupted run."""

import pytest

from tests.harness import long
from tests.harness.backends import EVERY_BACKEND, PORTABLE
from tests.harness.real_te import NEW_TE
from tests.harness.training import BF16, OFFLOAD, PRECISION_AWARE, RESHARDABLE, resume_flags

LORA = {'tuner_type': 'lora', 'lora_dropout': 0.3}
TP2 = {'tensor_model_parallel_size': 2}
JOBS = {
    'shuffled': {**BF16, 'train_dataloader_shuffle': True},
    'plain-optimizer': {**BF16, 'use_distributed_optimizer': False},
    'fp32-offload': OFFLOAD,
    'reshardable-offload': {**BF16, **OFFLOAD, **RESHARDABLE},
    'precision-aware-moments': {**BF16, **PRECISION_AWARE, 'exp_avg_dtype': 'bf16', 'exp_avg_sq_dtype': 'bf16'},
    'moe-ep2': {**BF16, 'expert_model_parallel_size': 2},
    'lora-with-dropout': {**BF16, **LORA},
    'lora-with-dropout-tp2-offload': {**BF16, **LORA, **TP2, **OFFLOAD},
}
QUICK = ('shuffled', 'lora-with-dropout-tp2-offload')


@pytest.mark.parametrize('kernels', EVERY_BACKEND)
@pytest.mark.parametrize('job', [job if job in QUICK else long(job) for job in JOBS])
def test_a_resumed_run_continues_the_uninterrupted_one(resumable, tiny, backend, tmp_path, job, kernels):
    flags = {**resumable, **(tiny('qwen3_moe') if 'moe' in job else {}), **JOBS[job]}
    train = backend(kernels).train
    options = {'ranks': 2, 'env': {'SWIFT_GUARD_LORA_FLAGS': 'apply'}}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', **options)
    resumed = train(resume_flags(flags, uninterrupted.checkpoint(2)), tmp_path / 'resumed', **options)
    assert resumed.losses == uninterrupted.losses[2:]


@pytest.mark.parametrize('kernels', EVERY_BACKEND)
@pytest.mark.parametrize(
    'saved, resumed',
    [long({}, {}), (RESHARDABLE, TP2), long(RESHARDABLE, {'pipeline_model_parallel_size': 2})],
    ids=['dp2', 'tp2', 'pp2'],
)
def test_one_ranks_checkpoint_resumes_under_another_layout(resumable, backend, tmp_path, saved, resumed, kernels):
    train = backend(kernels).train
    uninterrupted = train({**resumable, **saved}, tmp_path / 'uninterrupted')
    flags = resume_flags({**resumable, **saved, **resumed}, uninterrupted.checkpoint(2))
    assert train(flags, tmp_path / 'resumed', ranks=2).losses == pytest.approx(uninterrupted.losses[2:], rel=1e-4)


def test_checkpoints_move_between_the_real_engine_and_the_portable_kernels(resumable, tiny, backend, tmp_path):
    flags = {**resumable, **tiny('qwen3_moe'), 'save_steps': 1}
    uninterrupted = run = backend(NEW_TE).train(flags, tmp_path / 'uninterrupted')
    for step, kernels in enumerate((PORTABLE, NEW_TE), 1):
        run = backend(kernels).train(resume_flags(flags, run.checkpoint(step)), tmp_path / kernels)
        assert run.losses == pytest.approx(uninterrupted.losses[step:], rel=1e-4)
