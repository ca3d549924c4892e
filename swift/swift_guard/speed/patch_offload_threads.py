"""offload-threads: give the offloaded optimizer more than one CPU thread.

Upstream: with `--optimizer_cpu_offload true`, Megatron's `HybridDeviceOptimizer.step` runs Adam on the host, with as
many threads as torch has. torchrun sets OMP_NUM_THREADS=1 when it starts several ranks on a node.

Problem: each rank updates its parameters on one core. The other cores are idle, and the devices wait for the update.

Fix: for the duration of the update, raise torch's number of threads to the rank's share of the node's cores. The fused
Adam splits its work at cache-line boundaries, so any number of threads gives the same bits.
"""

import functools
import os
from pathlib import Path

from swift_guard.patching import MEGATRON_CORE, Patch, events
from swift_guard.upstream import Optimizer, Original, T, torch

PATCH = Patch(
    group='speed',
    fault='torchrun gives each rank one thread, so an offloaded Adam leaves most cores idle while the devices wait.',
    retire_when='Megatron runs its host optimizer on all the cores that are available to a rank.',
    contract={'HybridDeviceOptimizer.step': '`torch.get_num_threads()` is higher during the update.'},
    versions=MEGATRON_CORE,
)

MAX_THREADS = 8  # Adam is limited by memory bandwidth, and the data loaders need cores too
# The files that hold a container's CPU quota and then its period, in microseconds: for cgroup v2, and for cgroup v1.
_QUOTA_FILES = (
    ['/sys/fs/cgroup/cpu.max'],
    ['/sys/fs/cgroup/cpu/cpu.cfs_quota_us', '/sys/fs/cgroup/cpu/cpu.cfs_period_us'],
)


def _cores_in_quota(files: list[str]) -> int | None:
    """Return the number of cores that these cgroup files allow, or None if they are missing or set no limit."""
    try:
        words = []
        for file in files:
            words += Path(file).read_text().split()
        quota, period = map(int, words)
    except (OSError, ValueError):  # without a limit, the quota of cgroup v2 is 'max'
        return None
    if quota <= 0:  # without a limit, the quota of cgroup v1 is -1
        return None
    return quota // period


@functools.cache
def _threads_per_rank() -> int:
    """Return this rank's share of the cores that the node's ranks may use, from 1 to `MAX_THREADS`."""
    cores = 1
    if hasattr(os, 'sched_getaffinity'):
        cores = len(os.sched_getaffinity(0))
    # A container sees all of its machine's cores, and is paused if it uses more than its quota.
    for files in _QUOTA_FILES:
        allowed_cores = _cores_in_quota(files)
        if allowed_cores is not None:
            cores = min(cores, allowed_cores)
    ranks_on_node = int(os.environ.get('LOCAL_WORLD_SIZE', 1))
    return max(1, min(MAX_THREADS, cores // ranks_on_node))


@PATCH.acts(events.TRAIN.before)
def read_cpu_quota(call: events.TrainerCall) -> None:
    """Read the cgroup's CPU quota before training, so that no step opens a file."""
    _threads_per_rank()


@PATCH.wraps('megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer.step')
def step_with_more_threads(original: Original[T], self: Optimizer, *args: object, **kwargs: object) -> T:
    """Run a fused optimizer's update with more threads. If torch has several threads already, change nothing."""
    if torch.get_num_threads() > 1 or not self.defaults.get('fused') or _threads_per_rank() == 1:
        return original(self, *args, **kwargs)
    torch.set_num_threads(_threads_per_rank())
    try:
        return original(self, *args, **kwargs)
    finally:
        torch.set_num_threads(1)
