"""A job with the precision-aware optimizer resumes exactly."""

from tests.harness.training import BF16, has_fault, resume_flags, train, without


def test_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, 'use_precision_aware_optimizer': True}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=2, env=without('resume-precision-aware'))
    if has_fault('resume-precision-aware'):
        assert "KeyError: 'padding'" in unpatched.job.errors[0]
    else:
        assert unpatched.losses == uninterrupted.losses[2:]
    assert train(resume, tmp_path / 'patched', ranks=2).losses == uninterrupted.losses[2:]
