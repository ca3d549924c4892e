import pytest

from tests.harness.backends import EVERY_BACKEND
from tests.harness.training import BF16, PRECISION_AWARE, RESHARDABLE, resume_flags, without


@pytest.mark.parametrize('kernels', EVERY_BACKEND)
def test_a_reshardable_precision_aware_checkpoint_resumes(resumable, backend, tmp_path, kernels):
    flags, train = {**resumable, **BF16, **PRECISION_AWARE, **RESHARDABLE}, backend(kernels).train
    unbroken = train(flags, tmp_path / 'unbroken')
    resume = resume_flags(flags, unbroken.checkpoint(2))
    error = train(resume, tmp_path / 'stock', env=without('resume-remainders')).job.errors[0]
    assert 'in set_scaled_state' in error
    assert 'torch.int16' in error
    assert train(resume, tmp_path / 'patched').losses == unbroken.losses[2:]
    resharded = train({**resume, 'tensor_model_parallel_size': 2}, tmp_path / 'resharded', ranks=2)
    assert resharded.losses == pytest.approx(unbroken.losses[2:], rel=2e-3)
