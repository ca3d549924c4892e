"""On a simulated NPU, where each read of the device can be counted."""

import json

import pytest

from tests.harness import long
from tests.harness.fake_npu import on_npu
from tests.harness.probes import count_as_upstream
from tests.harness.training import BALANCED, train, without


def count_reads():
    import torch
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from tests.harness.fake_npu import runtime

    device_of, step, reads = runtime._device_of, BaseMegatronTrainer.run_train_step, [0]

    def counting(operator, args, kwargs):
        copied_back = operator is torch.ops.aten._copy_from.default and args[1].is_cpu
        reads[-1] += copied_back or operator is torch.ops.aten._local_scalar_dense.default
        return device_of(operator, args, kwargs)

    runtime._device_of = counting
    count_as_upstream(__file__)
    BaseMegatronTrainer.run_train_step = lambda *args: reads.append(0) or step(*args)
    return lambda: reads[3]


@pytest.mark.parametrize('padding_free', [False, long(True)])
def test_neither_measuring_nor_balancing_reads_the_device(dpo, tmp_path, padding_free):
    flags = {**dpo, 'train_iters': 4, 'rpo_alpha': 0.5, 'padding_free': padding_free, 'global_batch_size': 2}
    off = train(flags, tmp_path / 'off', count_reads, **on_npu(without('throughput', 'mask-on-device')))
    on = train(flags, tmp_path / 'on', count_reads, **on_npu(BALANCED))
    assert on.losses == pytest.approx(off.losses, rel=1e-4)
    assert on.job.results == off.job.results != [0]
    assert 'Steps are balanced' in on.job.output
    assert json.loads((on.output_dir / 'swift_guard_ranks.json').read_text())['work_seconds'][0] > 0
