"""A reward dataset's margin column reaches the loss, and not the model."""

from tests.harness.methods import method_job
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import train, without


def test_margins_reach_the_loss(sft, tmp_path):
    flags = method_job('rm', sft, tmp_path)
    (error,) = train(flags, tmp_path / 'unpatched', env=without('reward-margin')).job.errors
    assert "unexpected keyword argument 'margin'" in error
    assert_matches(train(flags, tmp_path / 'patched'), reference_history(flags))
