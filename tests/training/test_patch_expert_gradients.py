"""Each expert's gradient is summed over all copies of that expert."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.training import has_fault, resume_flags, train, without
from tests.matrix.configurations import Configuration

OFF = without('expert-gradients')


@pytest.mark.parametrize('layout', [Configuration('moe', tp=2, sp=True), Configuration('moe', dp=2, etp=2)], ids=str)
def test_experts_learn_from_every_token(bench, layout):
    _, worst_unpatched_parameter = bench.faults(layout, OFF).get('gradients', (0, ''))
    assert ('.experts.' in worst_unpatched_parameter) == has_fault('expert-gradients')
    assert not bench.faults(layout)

    assert ('expert-gradients' in flagged(bench.folder(layout, OFF))) == has_fault('expert-gradients')
    assert 'expert-gradients' not in flagged(bench.folder(layout))


@pytest.mark.long
def test_optimizer_state_moves_between_unpatched_and_patched_runs(resumable, tiny, tmp_path):
    flags = {**resumable, **tiny('qwen3_moe'), **Configuration('moe', tp=2, sp=True).flags()}
    patched = train(flags, tmp_path / 'patched', ranks=2)
    unpatched = train(resume_flags(flags, patched.checkpoint(2)), tmp_path / 'unpatched', ranks=2, env=OFF)
    assert unpatched.losses[0] == patched.losses[2]
    back = train(resume_flags(flags, unpatched.checkpoint(4)), tmp_path / 'back', ranks=2)
    assert ('expert-gradients' in flagged(back)) == has_fault('expert-gradients')  # from the run that it continues
    assert back.losses == pytest.approx(unpatched.losses[-1:], rel=0.05)  # It saved one of the diverged copies.
