import pytest

from tests.harness.methods import LAYOUTS
from tests.harness.reference import reference_history
from tests.harness.training import train, without

OFF = without('loss-normalisation')


def first_norms(flags, folder):
    flags = {**flags, 'train_iters': 1, 'save_safetensors': False}
    return [train(flags, folder / str(bool(env)), ranks=2, env=env).metric('grad_norm')[0] for env in (OFF, None)]


def test_dpos_gradient_does_not_grow_with_the_ranks(dpo, tmp_path):
    right = reference_history(dpo)['grad_norm'][0]
    assert first_norms({**dpo, 'calculate_per_token_loss': True}, tmp_path) == pytest.approx(
        [2 * right, right], rel=1e-4
    )


def test_a_mean_within_micro_batches_does_not_depend_on_the_cut(sft, tmp_path):
    flags = {**sft, 'calculate_per_token_loss': False}
    right = reference_history({**flags, 'train_iters': 1})['grad_norm'][0]
    stock, patched = first_norms({**flags, **LAYOUTS['cp2']}, tmp_path)
    assert stock != pytest.approx(right, rel=1e-3)
    assert patched == pytest.approx(right, rel=1e-4)
