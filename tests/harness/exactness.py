"""Watch a job closely enough to show that a speed-up changes no bit, and which device syncs it removes."""

import hashlib
import sys
from collections import Counter
from pathlib import Path


def record_gradients():
    """In a rank, return a list that gets a digest of all gradients at each optimizer step."""
    import torch
    from megatron.core.optimizer import ChainedOptimizer

    step = ChainedOptimizer.step
    digests = []

    def digest_and_step(optimizer):
        digest = hashlib.sha256()
        for chunk in optimizer.model_chunks:
            for parameter in chunk.parameters():
                if parameter.requires_grad:
                    digest.update(parameter.main_grad.cpu().flatten().view(torch.uint8).numpy().tobytes())
        digests.append(digest.hexdigest())
        return step(optimizer)

    ChainedOptimizer.step = digest_and_step
    return digests


def _reader():
    """Name the function that reads the device now. Return None for a fake kernel, which computes on the host."""
    frame = sys._getframe(2)
    while frame.f_globals['__name__'].startswith(('tests.harness.fake_npu', 'torch.', 'torch_npu.')):
        if frame.f_globals['__name__'] == 'tests.harness.fake_npu.kernels':
            return None
        frame = frame.f_back
    return f'{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}'


def record_npu_reads():
    """In a rank on the simulated NPU, return a counter of the reads from the device, by `file.py:function`."""
    import torch

    from tests.harness.fake_npu import runtime

    device_of = runtime._device_of
    reads = Counter()

    def count(operator, args, kwargs):
        copies_to_host = operator is torch.ops.aten._copy_from.default and args[1].is_cpu
        if copies_to_host or operator is torch.ops.aten._local_scalar_dense.default:
            reader = _reader()
            if reader:
                reads[reader] += 1
        return device_of(operator, args, kwargs)

    runtime._device_of = count
    return reads
