"""A resume that cannot load the saved optimizer state is refused, with the remedies."""

import shutil

import pytest

from tests.harness.auditing import flagged
from tests.harness.real_te import NEW_TE
from tests.harness.training import BF16, OFFLOAD, PRECISION_AWARE, resume_flags, train, without

OFF = without('resume-layout')
PP2 = {'pipeline_model_parallel_size': 2}


def test_another_split_of_the_layers_is_refused(resumable, tmp_path):
    uninterrupted = train({**resumable, **PP2}, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags({**resumable, **PP2, 'virtual_pipeline_model_parallel_size': 2}, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=2, env=OFF)
    assert 'virtual_pipeline_model_parallel_size' not in ''.join(filter(None, unpatched.job.errors))
    assert any(unpatched.job.exit_codes) or unpatched.losses != pytest.approx(uninterrupted.losses[2:], rel=1e-3)
    for error in train(resume, tmp_path / 'patched', ranks=2).job.errors:
        assert '--virtual_pipeline_model_parallel_size None (now 2)' in error
    remedied = train({**resume, 'no_load_optim': True}, tmp_path / 'remedied', ranks=2)
    assert remedied.losses[0] == pytest.approx(uninterrupted.losses[2], rel=1e-5)
    assert 'resume-layout' in flagged(unpatched)
    assert 'resume-layout' not in flagged(tmp_path / 'patched')


@pytest.mark.long
def test_a_checkpoint_without_optimizer_state(resumable, tmp_path):
    first = train({**resumable, 'no_save_optim': True}, tmp_path / 'first')
    resume = resume_flags(resumable, first.checkpoint(2))
    assert 'KeyError' in train(resume, tmp_path / 'unpatched', env=OFF).job.errors[0]
    assert 'pass --no_load_optim true' in train(resume, tmp_path / 'patched').job.errors[0]
    assert train({**resume, 'no_load_optim': True}, tmp_path / 'remedied').losses[0] == first.losses[2]


def test_master_weights_in_another_format_are_refused(resumable, backend, tmp_path):
    flags = {**resumable, **BF16, **PRECISION_AWARE}
    train = backend(NEW_TE).train
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    dropped = {'use_precision_aware_optimizer': False}
    unpatched = train({**resume, **dropped}, tmp_path / 'unpatched', env=OFF)
    assert unpatched.losses[-1] > uninterrupted.losses[-1] + 1
    assert '--use_precision_aware_optimizer True (now False)' in flagged(unpatched)['resume-layout']
    for change, named in (
        (dropped, '--use_precision_aware_optimizer True (now False)'),
        (OFFLOAD, '--optimizer_cpu_offload False (now True)'),
        ({'main_params_dtype': 'fp16'}, '--main_params_dtype float32 (now float16)'),
    ):
        assert named in train({**resume, **change}, tmp_path / 'patched').job.errors[0]
        assert 'resume-layout' not in flagged(tmp_path / 'patched')

    shutil.rmtree(uninterrupted.output_dir)
    assert 'the loss of a random model' in flagged(unpatched)['resume-layout']


@pytest.mark.long
def test_another_optimizer_can_load_full_master_weights(resumable, backend, tmp_path):
    flags = {**resumable, **BF16}
    train = backend(NEW_TE).train
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    resumed = train({**resume, **PRECISION_AWARE}, tmp_path / 'resumed')
    assert resumed.losses == pytest.approx(uninterrupted.losses[2:], rel=1e-3)
    assert '--optimizer_cpu_offload False (now True)' in train({**resume, **OFFLOAD}, tmp_path / 'no').job.errors[0]
