"""Every rank knows the best checkpoint, so rotation keeps it."""

import pytest

from tests.harness.auditing import flagged
from tests.harness.training import train, without


def hccl_has_no_float64():
    """MindSpeed reduces an fp32 copy of a float64 tensor, and does not write it back."""
    import torch
    import torch.distributed as dist
    from swift.megatron.trainers import MegatronTrainer

    all_reduce = dist.all_reduce
    finalize = MegatronTrainer.finalize_training
    states = []

    def all_reduce_without_float64(tensor, *args, **kwargs):
        if tensor.dtype == torch.float64:
            tensor = tensor.float()
        return all_reduce(tensor, *args, **kwargs)

    def record_state_and_finalize(self):
        states.append(self.state)
        return finalize(self)

    dist.all_reduce = all_reduce_without_float64
    MegatronTrainer.finalize_training = record_state_and_finalize
    return lambda: (states[0].best_global_step, states[0].best_metric)


def test_the_best_checkpoint_survives_rotation(sft, tmp_path):
    # The loss falls, so by this measure the first checkpoint stays the best.
    flags = {**sft, 'greater_is_better': True, 'val_dataset': f'{sft["dataset"]}#4', 'train_iters': 3}
    flags.update(save_steps=1, save_total_limit=2)
    unpatched = train(flags, tmp_path / 'unpatched', hccl_has_no_float64, ranks=2, env=without('best-checkpoint'))
    assert not unpatched.checkpoint(1).exists()
    patched = train(flags, tmp_path / 'patched', hccl_has_no_float64, ranks=2)
    assert patched.checkpoint(1).exists()
    assert patched.job.results == [unpatched.job.results[-1]] * 2
    assert 'best-checkpoint' in flagged(unpatched)
    assert 'best-checkpoint' not in flagged(patched)


@pytest.mark.long
def test_the_metric_may_be_spelled_as_in_the_log(sft, tmp_path):
    flags = {**sft, 'val_dataset': f'{sft["dataset"]}#4', 'train_iters': 1, 'metric_for_best_model': 'eval_loss'}
    for name, env, best in (('unpatched', without('best-checkpoint'), None), ('patched', None, 1)):
        assert train(flags, tmp_path / name, hccl_has_no_float64, env=env).job.succeeded().results[0][0] == best
    assert 'best-checkpoint' in flagged(tmp_path / 'unpatched')
    assert 'best-checkpoint' not in flagged(tmp_path / 'patched')
    mistyped = train({**flags, 'metric_for_best_model': 'acc'}, tmp_path / 'mistyped').job.succeeded()
    assert '--metric_for_best_model acc is not a metric of this evaluation. Use one of: loss' in mistyped.output
