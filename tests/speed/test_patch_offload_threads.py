"""The offloaded optimizer gets several threads, and gives the same bits with any number of them."""

import os

import pytest

from tests.harness.ranks import in_process
from tests.harness.training import OFFLOAD, train, without


def note_threads():
    """The rank's result is the numbers of threads in the host's Adam, and the number after training."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    seen = set()

    def note(optimizer, *_):
        if type(optimizer) is torch.optim.AdamW:
            seen.add(torch.get_num_threads())

    register_optimizer_step_pre_hook(note)
    return lambda: (seen, torch.get_num_threads())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason='it needs two cores')
def test_only_the_host_optimizer_gets_more_threads(sft, tmp_path):
    flags = {**sft, **OFFLOAD, 'train_iters': 2}
    unpatched = train(flags, tmp_path / 'unpatched', note_threads, env=without('offload-threads'))
    patched = train(flags, tmp_path / 'patched', note_threads)
    assert patched.losses == unpatched.losses
    assert unpatched.job.results[0] == ({1}, 1)
    during, after = patched.job.results[0]
    assert min(during) > 1
    assert after == 1


def distinct_results():
    """Run the same fused Adam with several numbers of threads, and count the different results."""
    import torch

    results = set()
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        weights = [torch.randn(size) for size in (1_000_003, 65_537, 17)]
        adam = torch.optim.AdamW(weights, fused=True)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.rand(len(weight))
            adam.step()
        results.add(torch.cat(weights).numpy().tobytes())
    return len(results)


def test_any_number_of_threads_gives_the_same_bits():
    assert in_process(distinct_results) == 1
