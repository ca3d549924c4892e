import pytest

from tests.harness.releases import needs_fault
from tests.harness.training import BF16, OFFLOAD, resume_flags, train, without

pytestmark = needs_fault('resume-adam-step')


def test_adam_counts_on_after_a_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, **OFFLOAD, 'use_precision_aware_optimizer': True}
    unbroken = train(flags, tmp_path / 'unbroken', ranks=2)
    resume = resume_flags(flags, unbroken.checkpoint(2))
    stock = train(resume, tmp_path / 'stock', ranks=2, env=without('resume-adam-step'))
    assert stock.losses[0] == unbroken.losses[2]
    assert stock.losses[1:] != pytest.approx(unbroken.losses[3:], abs=1e-3)
    assert train(resume, tmp_path / 'patched', ranks=2).losses == unbroken.losses[2:]
