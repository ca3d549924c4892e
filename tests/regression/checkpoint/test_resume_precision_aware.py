from tests.harness.training import BF16, has_fault, resume_flags, train, without


def test_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, 'use_precision_aware_optimizer': True}
    unbroken = train(flags, tmp_path / 'unbroken', ranks=2)
    resume = resume_flags(flags, unbroken.checkpoint(2))
    stock = train(resume, tmp_path / 'stock', ranks=2, env=without('resume-precision-aware'))
    assert any(stock.job.exit_codes) == has_fault('resume-precision-aware')
    assert train(resume, tmp_path / 'patched', ranks=2).losses == unbroken.losses[2:]
