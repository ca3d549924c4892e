import contextlib
import functools
import os
from pathlib import Path

from swift_guard.patching import MEGATRON_CORE, Patch, events
from swift_guard.upstream import Optimizer, Original, T, torch

PATCH = Patch(
    group='speed',
    fault='torchrun gives each rank one thread, so an offloaded Adam leaves most cores idle while the devices wait.',
    retire_when='Megatron runs its host optimizer on the cores that a rank has.',
    contract={'HybridDeviceOptimizer.step': '`torch.get_num_threads()` is higher during the update.'},
    versions=MEGATRON_CORE,
)
MAX_THREADS = 8  # Adam is bound by memory, and the data loaders need cores too
_QUOTAS = (['/sys/fs/cgroup/cpu.max'], ['/sys/fs/cgroup/cpu/cpu.cfs_quota_us', '/sys/fs/cgroup/cpu/cpu.cfs_period_us'])


@functools.cache
def _share_of_the_cores() -> int:
    """A container sees all of its machine's cores, and is paused if it uses more than its quota."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else 1]
    for files in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in Path(file).read_text().split())
            cores += [quota // period] if quota > 0 else []
    return max(1, min(MAX_THREADS, min(cores) // int(os.environ.get('LOCAL_WORLD_SIZE', 1))))


@PATCH.acts(events.TRAIN.before)
def count_the_cores(call: events.TrainerCall) -> None:
    """Read the quota now, so that no step opens a file."""
    _share_of_the_cores()


@PATCH.wraps('megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer.step')
def use_this_ranks_cores(original: Original[T], self: Optimizer, *args: object, **kwargs: object) -> T:
    """The fused Adam splits its work at whole cache lines, so any number of threads gives the same bits."""
    if torch.get_num_threads() > 1 or not self.defaults.get('fused') or _share_of_the_cores() == 1:
        return original(self, *args, **kwargs)
    torch.set_num_threads(_share_of_the_cores())
    try:
        return original(self, *args, **kwargs)
    finally:
        torch.set_num_threads(1)
