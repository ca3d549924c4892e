"""With optimizer offload, Adam's step count continues after a resume."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.releases import needs_fault
from tests.harness.training import BF16, OFFLOAD, resume_flags, train, without

pytestmark = needs_fault('resume-adam-step')


def test_the_step_count_of_adam_continues_after_a_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, **OFFLOAD, 'use_precision_aware_optimizer': True}
    uninterrupted = train(flags, tmp_path / 'uninterrupted', ranks=2)
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', ranks=2, env=without('resume-adam-step'))
    assert unpatched.losses[0] == uninterrupted.losses[2]
    assert unpatched.losses[1:] != pytest.approx(uninterrupted.losses[3:], abs=1e-3)
    assert train(resume, tmp_path / 'patched', ranks=2).losses == uninterrupted.losses[2:]
    assert 'resume-adam-step' in flagged(unpatched)
    assert 'resume-adam-step' not in flagged(tmp_path / 'patched')
