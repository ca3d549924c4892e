from collections.abc import Callable
from typing import Any

from swift_guard.device.accelerator import get_device
from swift_guard.patching import Patch
from swift_guard.patching.temporary import Overlay, swapped

PATCH = Patch(
    'best-checkpoint',
    fault='The best metric is shared in a float64 all-reduce, whose result MindSpeed discards, so rank 0 can delete '
    'the best checkpoint.',
    retire_when='ms-swift shares it in a dtype that HCCL has.',
)


@PATCH.wraps('swift.megatron.trainers.base:BaseMegatronTrainer._determine_best_metric')
def share_as_integers(original: Callable[..., bool], self: Any, metrics: Any) -> bool:
    from swift.megatron.trainers import base

    torch = base.torch

    def all_reduce(values: Any) -> None:
        # Every rank but one gives zeros, so the sum of the bit patterns is that rank's values, exactly.
        bits = values.view(torch.int32).to(get_device())
        torch.distributed.all_reduce(bits)
        values.view(torch.int32).copy_(bits)

    on_host = Overlay(torch, distributed=Overlay(torch.distributed, all_reduce=all_reduce))
    with swapped(base, torch=on_host, get_current_device=lambda: 'cpu'):
        return original(self, metrics)
