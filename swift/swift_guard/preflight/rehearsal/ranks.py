"""Run upstream's pipeline on ranks that this process starts."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Overlay, names
from swift_guard.preflight import forks
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import shrink
from swift_guard.preflight.sandbox import Sandbox, switch_off
from swift_guard.upstream import Pipeline, T, torch

_WRITER = 'megatron.core.dist_checkpointing.strategies.filesystem_async'
Work = Callable[[Pipeline], T]


def fork_the_checkpoint_helper() -> None:
    """Megatron would spawn one for a rank's first save, which imports torch all over again."""
    if not names.exists(f'{_WRITER}:mp'):  # megatron-core 0.21 saves without one
        return
    writer: Any = import_module(_WRITER)
    writer.mp = Overlay(writer.mp, get_context=lambda _: multiprocessing.get_context('fork'))


def skip_charts() -> None:
    """Upstream ends every run by drawing a PNG for each metric, which takes longer than a tiny run."""
    from swift.megatron.pipelines.train import sft

    sft.plot_images = lambda *args: None


def _share_the_cores() -> None:
    torch.set_num_threads(1)  # idle OpenMP threads spin, and there are more ranks than cores
    os.environ[settings.HEARTBEAT_TIMEOUT.name] = '600'
    if sys.platform == 'linux':
        # gloo's threads spin while another holds their lock, so waking one must not interrupt the holder.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    fork_the_checkpoint_helper()


def as_a_rank(job: Job, work: Work[T], off: tuple[str, ...] = ()) -> T:
    os.environ.setdefault('CUDA_DEVICE_MAX_CONNECTIONS', '1')  # as upstream's command does
    # The parent watches, and a watchdog for each rank would take a good part of a small machine.
    switch_off('watchdog', 'preemption', *off)
    pipeline = job.pipeline  # the first import, as upstream adapts Megatron to an NPU in it
    if settings.on_cpu():
        _share_the_cores()
    skip_charts()
    shrink.fold_the_vocabulary()
    return work(pipeline(pipeline.args_class(**job.flags)))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('', 0))
        return probe.getsockname()[1]


class Ranks:
    """All of a job's ranks, as forks on this machine's CPU that meet on loopback."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def run(self, job: Job, work: Work[T]) -> list[T]:
        """`work` gets each rank's pipeline. The results are those of this node's ranks."""
        meeting = {'MASTER_ADDR': '127.0.0.1', 'MASTER_PORT': str(free_port())}
        environments = [{**os.environ, **job.rank_variables(rank), **meeting} for rank in range(job.world_size)]
        works = [partial(as_a_rank, job, work, ('attention-probe',))] * job.world_size
        outcomes = forks.run(works, self.sandbox.log, as_ranks=True, environments=environments)
        if failure := forks.first_failure(outcomes):
            failure.require_its_packages()
            who = 'The ranks' if failure.index is None else f'Rank {failure.index} of {job.world_size}'
            raise SwiftGuardError(f'{who} failed: {failure.message}')
        return outcomes

    def decide(self, value: object, judge: Callable[[list[Any]], T]) -> T:
        """Each node gives a JSON value, and gets what node 0 makes of them all."""
        return judge([value])

    def of_node_0(self, make: Callable[[], T]) -> T:
        """Only node 0 calls it. Every node gets its JSON value."""
        return make()
