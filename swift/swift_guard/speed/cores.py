"""Decide how many CPU threads a rank may use. torchrun gives each rank one, however many cores the node has."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swift_guard.upstream import torch

MAX_THREADS = 8  # Adam and copies are limited by memory bandwidth, and the data loaders need cores too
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
def available() -> int:
    """Return the number of cores that the node's ranks may use. Only the first call opens files."""
    cores = 1
    if hasattr(os, 'sched_getaffinity'):
        cores = len(os.sched_getaffinity(0))
    # A container sees all of its machine's cores, and is paused if it uses more than its quota.
    for files in _QUOTA_FILES:
        allowed_cores = _cores_in_quota(files)
        if allowed_cores is not None:
            cores = min(cores, allowed_cores)
    return cores


def _ranks_on_node() -> int:
    return int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def _within_limits(threads: int) -> int:
    return max(1, min(MAX_THREADS, threads))


def share_of_rank() -> int:
    """Return the number of threads for work that all of the node's ranks do at once, from 1 to `MAX_THREADS`."""
    return _within_limits(available() // _ranks_on_node())


def left_by_waiting_ranks() -> int:
    """Return the number of threads for work that the node's other ranks wait for, from 1 to `MAX_THREADS`.

    A rank that waits for its device polls it, and so keeps one core busy.
    """
    waiting_ranks = _ranks_on_node() - 1
    return _within_limits(available() - waiting_ranks)


@contextmanager
def more_threads(threads: int) -> Iterator[None]:
    """Give torch this many threads within the block. If torch has several threads already, change nothing."""
    if threads == 1 or torch.get_num_threads() > 1:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(1)
