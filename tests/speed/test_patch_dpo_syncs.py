"""DPO gives the same bits without its reads from the device, and with one all-reduce of the metrics per step."""

import copy

import pytest

from swift_guard.common import run_state
from tests.harness import long
from tests.harness.probes import count_as_upstream
from tests.harness.training import train, without


def count_waits():
    """Count the reads of a boundary that was sent to the device, and the all-reduces of the metrics."""
    import torch
    import torch.distributed as dist
    from swift.megatron.trainers import MegatronDPOTrainer

    all_reduce = dist.all_reduce
    waits = {'reads': 0, 'reductions': 0}

    class OnTheDevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.__index__:
                waits['reads'] += 1
            return super().__torch_function__(function, types, args, kwargs)

    def forward_step(self, *args, step=MegatronDPOTrainer.forward_step):
        output, loss = step(self, *args)
        packed = loss.keywords['packed_seq_params']
        counting = copy.copy(packed)
        loss.keywords['packed_seq_params'] = counting
        counting.cu_seqlens_q = packed.cu_seqlens_q.as_subclass(OnTheDevice)
        run_state.note_on(counting.cu_seqlens_q).host_copy = run_state.notes_of(packed.cu_seqlens_q).host_copy
        return output, loss

    def counted(tensor, *args, **kwargs):
        if tensor.shape[-1:] == (8,):  # DPO with RPO has eight metrics
            waits['reductions'] += 1
        return all_reduce(tensor, *args, **kwargs)

    count_as_upstream(__file__)
    MegatronDPOTrainer.forward_step = forward_step
    dist.all_reduce = counted
    return lambda: waits


def test_the_same_bits_without_waiting(dpo, tmp_path):
    flags = {**dpo, 'rpo_alpha': 0.5, 'global_batch_size': 12, 'train_iters': 2}
    unpatched = train(flags, tmp_path / 'unpatched', count_waits, ranks=2, env=without('dpo-syncs'))
    patched = train(flags, tmp_path / 'patched', count_waits, ranks=2)
    for name in ('loss', 'grad_norm', 'nll_loss', 'rewards/margins', 'logps/chosen'):
        assert patched.metric(name) == unpatched.metric(name)
    assert unpatched.job.results[0]['reads'] >= 8 * 12
    assert unpatched.job.results[0]['reductions'] == 6
    assert patched.job.results[0] == {'reads': 0, 'reductions': 2}


def note_the_first_use_of_the_group():
    """The rank's result is whether the data-parallel group had been used when Adam first allocated its state."""
    from megatron.core import mpu
    from megatron.core.optimizer import ChainedOptimizer

    step = ChainedOptimizer.step
    uses = []

    def noted(optimizer):
        uses.append(mpu.get_data_parallel_group()._get_sequence_number_for_group())
        return step(optimizer)

    ChainedOptimizer.step = noted
    return lambda: uses[0] > 0


@pytest.mark.parametrize('job, is_used', [('dpo', True), long('sft', False)])
def test_the_group_is_opened_before_the_optimizer_allocates(request, tmp_path, job, is_used):
    run = train({**request.getfixturevalue(job), 'train_iters': 1}, tmp_path, note_the_first_use_of_the_group, ranks=2)
    assert run.job.succeeded().results == [is_used] * 2
