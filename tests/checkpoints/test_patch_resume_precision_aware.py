from tests.harness.training import BF16, has_fault, resume_flags, train, without


def test_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, 'use_precision_aware_optimizer': True}
    unbroken = train(flags, tmp_path / 'unbroken', ranks=2)
    resume = resume_flags(flags, unbroken.checkpoint(2))
    stock = train(resume, tmp_path / 'stock', ranks=2, env=without('resume-precision-aware'))
    if has_fault('resume-precision-aware'):
        assert "KeyError: 'padding'" in stock.job.errors[0]
    else:
        assert stock.losses == unbroken.losses[2:]
    assert train(resume, tmp_path / 'patched', ranks=2).losses == unbroken.losses[2:]
