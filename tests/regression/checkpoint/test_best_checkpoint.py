from tests.harness.training import train, without


def hccl_has_no_float64():
    """MindSpeed reduces an fp32 copy of a float64 tensor, and does not write it back."""
    import torch
    import torch.distributed as dist
    from swift.megatron.trainers import MegatronTrainer

    all_reduce, finalize, states = dist.all_reduce, MegatronTrainer.finalize_training, []
    dist.all_reduce = lambda x, *args, **kwargs: all_reduce(
        x.float() if x.dtype == torch.float64 else x, *args, **kwargs
    )
    MegatronTrainer.finalize_training = lambda self: states.append(self.state) or finalize(self)
    return lambda: (states[0].best_global_step, states[0].best_metric)


def test_the_best_checkpoint_survives_rotation(sft, tmp_path):
    # The loss falls, so by this measure the first checkpoint stays the best.
    flags = {**sft, 'greater_is_better': True, 'val_dataset': f'{sft["dataset"]}#4', 'train_iters': 3}
    flags.update(save_steps=1, save_total_limit=2)
    stock = train(flags, tmp_path / 'stock', hccl_has_no_float64, ranks=2, env=without('best-checkpoint'))
    assert not stock.checkpoint(1).exists()
    patched = train(flags, tmp_path / 'patched', hccl_has_no_float64, ranks=2)
    assert patched.checkpoint(1).exists()
    assert patched.job.results == [stock.job.results[-1]] * 2
