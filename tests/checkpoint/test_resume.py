"""Stop at a step, resume, and get the unbroken run's losses."""

import pytest

from tests.harness.training import BF16, OFFLOAD, resume_flags, train

LORA = {'tuner_type': 'lora', 'lora_dropout': 0.3}
RESHARDABLE = {'dist_ckpt_optim_fully_reshardable': True}
TP2 = {'tensor_model_parallel_size': 2}
JOBS = {
    'shuffled': {**BF16, 'train_dataloader_shuffle': True},
    'plain-optimizer': {**BF16, 'use_distributed_optimizer': False},
    'fp32-offload': OFFLOAD,
    'reshardable-offload': {**BF16, **OFFLOAD, **RESHARDABLE},
    'lora-with-dropout': {**BF16, **LORA},
    'lora-with-dropout-tp2-offload': {**BF16, **LORA, **TP2, **OFFLOAD},
}


@pytest.mark.parametrize('job', JOBS)
def test_a_resumed_run_continues_the_unbroken_one(resumable, tmp_path, job):
    flags = {**resumable, **JOBS[job]}
    options = {'ranks': 2, 'env': {'SWIFT_GUARD_LORA_FLAGS': 'apply'}}
    unbroken = train(flags, tmp_path / 'unbroken', **options)
    resumed = train(resume_flags(flags, unbroken.checkpoint(2)), tmp_path / 'resumed', **options)
    assert resumed.losses == unbroken.losses[2:]


@pytest.mark.parametrize(
    'saved, resumed',
    [({}, {}), (RESHARDABLE, TP2), (RESHARDABLE, {'pipeline_model_parallel_size': 2})],
    ids=['dp2', 'tp2', 'pp2'],
)
def test_one_ranks_checkpoint_resumes_under_another_layout(resumable, tmp_path, saved, resumed):
    unbroken = train({**resumable, **saved}, tmp_path / 'unbroken')
    flags = resume_flags({**resumable, **saved, **resumed}, unbroken.checkpoint(2))
    assert train(flags, tmp_path / 'resumed', ranks=2).losses == pytest.approx(unbroken.losses[2:], rel=1e-4)
