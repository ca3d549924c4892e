"""With optimizer offload, loaded weights are kept and a resume is exact."""

import re

import pytest

from tests.harness import long
from tests.harness.auditing import flagged
from tests.harness.releases import needs_fault
from tests.harness.training import BF16, OFFLOAD, PRECISION_AWARE, resume_flags, train, without

pytestmark = needs_fault('offload-checkpoint')

OFF = without('offload-checkpoint')


def fill_weights_before_loading():
    """Fill the uninitialised weights with -0.5, and report how many have that value again after training."""
    from swift.megatron.trainers import base

    wrap = base.wrap_model
    weights = []

    def fill_and_wrap(args, models, *others, **options):
        weights.extend(models[0].parameters())
        for weight in weights:
            weight.data.fill_(-0.5)
        return wrap(args, models, *others, **options)

    base.wrap_model = fill_and_wrap
    return lambda: sum(bool(((weight + 0.5).abs() < 0.1).all()) for weight in weights)


def test_loaded_weights_survive_the_first_step(resumable, tmp_path):
    flags = {**resumable, **BF16, 'train_iters': 2}
    flags['mcore_model'] = train(flags, tmp_path / 'first').checkpoint(2)
    expected = pytest.approx(train(flags, tmp_path / 'on-device').losses, rel=1e-2)
    unpatched = train({**flags, **OFFLOAD}, tmp_path / 'unpatched', fill_weights_before_loading, env=OFF)
    assert unpatched.job.succeeded().results[0] > 0
    assert '--mcore_model' in flagged(unpatched)['offload-checkpoint']
    patched = train({**flags, **OFFLOAD}, tmp_path / 'patched', fill_weights_before_loading)
    assert patched.losses == expected
    assert patched.job.results[0] == 0
    assert 'offload-checkpoint' not in flagged(patched)


@pytest.mark.parametrize(
    'changes, is_affected',
    [
        long({**BF16, **PRECISION_AWARE}, False),
        long(PRECISION_AWARE, True),
        long({**BF16, 'tuner_type': 'lora'}, False),
    ],
    ids=['bf16-precision-aware', 'fp32-precision-aware', 'lora-on-mcore'],
)
def test_the_audit_flags_only_the_jobs_that_lose_their_weights(resumable, tmp_path, changes, is_affected):
    flags = {**resumable, 'train_iters': 2}
    flags['mcore_model'] = train(flags, tmp_path / 'first').checkpoint(2)
    flags.update(OFFLOAD, **changes)
    unpatched = train(flags, tmp_path / 'unpatched', fill_weights_before_loading, env=OFF)
    patched = train(flags, tmp_path / 'patched', fill_weights_before_loading)
    assert (unpatched.losses != patched.losses) == is_affected
    assert ('offload-checkpoint' in flagged(unpatched)) == is_affected


def test_resume(resumable, tmp_path):
    flags = {**resumable, **BF16, **OFFLOAD}
    uninterrupted = train(flags, tmp_path / 'uninterrupted')
    resume = resume_flags(flags, uninterrupted.checkpoint(2))
    unpatched = train(resume, tmp_path / 'unpatched', env=OFF)
    assert re.search(r'in _update_fp32_params_by_new_state.*KeyError: tensor', unpatched.job.errors[0], re.DOTALL)
    assert 'offload-checkpoint' not in flagged(unpatched)  # A crash leaves no wrong model.
    assert train(resume, tmp_path / 'patched').losses == uninterrupted.losses[2:]
