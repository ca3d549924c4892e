"""An fp16 overflow skips a step, and only a lasting NaN ends the job."""

import pytest

from tests.harness import long
from tests.harness.backends import PORTABLE
from tests.harness.real_te import NEW_TE
from tests.harness.training import logged_steps, without

DEFAULTS = dict.fromkeys(('torch_dtype', 'bf16', 'fp16'))  # for an fp32 checkpoint they mean fp16


def compute_nan():
    from swift.megatron.trainers import MegatronTrainer

    loss_func = MegatronTrainer.loss_func
    MegatronTrainer.loss_func = lambda self, output, **named: loss_func(self, output * float('nan'), **named)


@pytest.mark.parametrize('kernels', [PORTABLE, long(NEW_TE)])
def test_the_loss_scale_is_lowered_and_the_model_trains(sft, backend, tmp_path, kernels):
    flags = {**sft, **DEFAULTS, 'train_iters': 36, 'global_batch_size': 2, 'lr': 1e-2}
    train = backend(kernels).train
    assert 'not finite in step 1' in train(flags, tmp_path / 'unpatched', env=without('fp16-overflow')).job.errors[0]
    losses = train(flags, tmp_path / 'patched').losses
    assert losses[-1] < losses[0] - 1


def test_a_nan_at_every_loss_scale_still_ends_the_job(sft, backend, tmp_path):
    flags = {**sft, **DEFAULTS, 'train_iters': 60, 'global_batch_size': 1, 'micro_batch_size': 1}
    assert 'not finite in 50 steps in a row' in backend(PORTABLE).train(flags, tmp_path, compute_nan).job.errors[0]
    assert len(logged_steps(tmp_path)) < 50
