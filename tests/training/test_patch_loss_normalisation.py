"""The scale of the gradient does not depend on the parallel layout."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.methods import LAYOUTS
from tests.harness.reference import reference_history
from tests.harness.training import train, without

OFF = without('loss-normalisation')


def first_norm(flags, folder, env=None):
    """Return the gradient norm of the first step on two ranks."""
    flags = {**flags, 'train_iters': 1, 'save_safetensors': False}
    return train(flags, folder, ranks=2, env=env).metric('grad_norm')[0]


def test_the_dpo_gradient_does_not_grow_with_the_ranks(dpo, tmp_path):
    expected = reference_history(dpo)['grad_norm'][0]
    flags = {**dpo, 'calculate_per_token_loss': True}
    assert first_norm(flags, tmp_path / 'unpatched', OFF) == pytest.approx(2 * expected, rel=1e-4)
    assert first_norm(flags, tmp_path / 'patched') == pytest.approx(expected, rel=1e-4)
    assert 'loss-normalisation' in flagged(tmp_path / 'unpatched')
    assert 'loss-normalisation' not in flagged(tmp_path / 'patched')


def test_a_mean_within_micro_batches_does_not_depend_on_context_parallelism(sft, tmp_path):
    flags = {**sft, 'calculate_per_token_loss': False}
    expected = reference_history({**flags, 'train_iters': 1})['grad_norm'][0]
    sharded = {**flags, **LAYOUTS['cp2']}
    assert first_norm(sharded, tmp_path / 'unpatched', OFF) != pytest.approx(expected, rel=1e-3)
    assert first_norm(sharded, tmp_path / 'patched') == pytest.approx(expected, rel=1e-4)
    assert 'loss-normalisation' in flagged(tmp_path / 'unpatched')
    assert 'loss-normalisation' not in flagged(tmp_path / 'patched')
