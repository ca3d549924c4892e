"""The precision-aware optimizer resumes from a fully reshardable checkpoint."""

import pytest

from tests.harness.backends import EVERY_BACKEND
from tests.harness.training import BF16, PRECISION_AWARE, RESHARDABLE, resume_flags, without


@pytest.mark.parametrize('kernels', EVERY_BACKEND)
def test_a_reshardable_precision_aware_checkpoint_resumes(resumable, backend, tmp_path, kernels):
    flags = {**resumable, **BF16, **PRECISION_AWARE, **RESHARDABLE}
    train = backend(kernels).train
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    error = train(resume, tmp_path / 'unpatched', env=without('resume-remainders')).job.errors[0]
    assert 'in set_scaled_state' in error
    assert 'torch.int16' in error
    assert train(resume, tmp_path / 'patched').losses == uninterrupted.losses[2:]
    resharded = train({**resume, 'tensor_model_parallel_size': 2}, tmp_path / 'resharded', ranks=2)
    assert resharded.losses == pytest.approx(uninterrupted.losses[2:], rel=2e-3)
