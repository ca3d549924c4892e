"""save-threads: give the copies of a save more than one CPU thread.

Upstream: `GPTBridge.save_weights` splits, joins and transposes the weights in rank 0's host memory, with as many
threads as torch has. torchrun sets OMP_NUM_THREADS=1 when it starts several ranks on a node.

Problem: one core makes all of these copies, while the other cores are idle and every device waits.

Fix: for the duration of the save, give rank 0 the cores that the waiting ranks of its node leave. The other ranks get
their share of the cores, because they assemble large weights that they then send to rank 0.
"""

from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.patching import MCORE_BRIDGE, Patch
from swift_guard.speed import cores
from swift_guard.upstream import BRIDGE, Model, Original, T

PATCH = Patch(
    group='speed',
    fault='torchrun gives each rank one thread, so one core makes all the copies of a save while the devices wait.',
    retire_when='mcore-bridge saves with all the cores that are available to the writing rank.',
    contract={'save_weights': '`torch.get_num_threads()` is higher during the save.'},
    versions=MCORE_BRIDGE,
)


@PATCH.wraps(f'{BRIDGE}.save_weights')
def save_with_more_threads(
    original: Original[T], self: Any, mg_models: list[Model], *args: object, **kwargs: object
) -> T:
    """Save with more threads, unless the number of threads could change the saved values."""
    if _has_lora_on_cpu(mg_models):
        return original(self, mg_models, *args, **kwargs)
    threads = cores.left_by_waiting_ranks() if is_rank_zero() else cores.share_of_rank()
    with cores.more_threads(threads):
        return original(self, mg_models, *args, **kwargs)


def _has_lora_on_cpu(models: list[Model]) -> bool:
    """Return whether the save may merge LoRA on the CPU, where a product's rounding can depend on the threads."""
    for model in models:
        for name, parameter in model.named_parameters():
            if '.lora_A.' in name:
                return parameter.device.type == 'cpu'
    return False
