"""Measuring and balancing add no read from the device. A simulated NPU lets the test count each read."""

import json

import pytest

from tests.harness import long
from tests.harness.fake_npu import on_npu
from tests.harness.probes import count_as_upstream
from tests.harness.training import BALANCED, train, without


def count_reads():
    """The rank's result is the number of values that it reads from the device in the third step."""
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from tests.harness.fake_npu import runtime

    device_of = runtime._device_of
    step = BaseMegatronTrainer.run_train_step
    reads = [0]  # before training, and then in each step

    def counting(operator, args, kwargs):
        copied_back = operator is torch.ops.aten._copy_from.default and args[1].is_cpu
        if copied_back or operator is torch.ops.aten._local_scalar_dense.default:
            reads[-1] += 1
        return device_of(operator, args, kwargs)

    def step_with_new_count(*args):
        reads.append(0)
        return step(*args)

    runtime._device_of = counting
    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = step_with_new_count
    return lambda: reads[3]


@pytest.mark.parametrize('padding_free', [False, long(True)])
def test_neither_measuring_nor_balancing_reads_the_device(dpo, tmp_path, padding_free):
    flags = {**dpo, 'train_iters': 4, 'rpo_alpha': 0.5, 'padding_free': padding_free, 'global_batch_size': 2}
    off = train(flags, tmp_path / 'off', count_reads, **on_npu(without('throughput', 'mask-on-device')))
    on = train(flags, tmp_path / 'on', count_reads, **on_npu(BALANCED))
    assert on.losses == pytest.approx(off.losses, rel=1e-4)
    assert off.job.results != [0]
    assert on.job.results == off.job.results
    assert 'Steps are balanced' in on.job.output
    assert json.loads((on.output_dir / 'swift_guard_ranks.json').read_text())['work_seconds'][0] > 0
