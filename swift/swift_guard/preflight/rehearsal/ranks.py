"""Start the ranks of a small job, and run a function on the ms-swift pipeline of each rank."""

import contextlib
import multiprocessing
import os
import random
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Overlay, names
from swift_guard.preflight import processes
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import small_model
from swift_guard.preflight.sandbox import Sandbox, disable_patches
from swift_guard.upstream import Json, Pipeline, T, torch

# A function that runs on every rank. It gets the rank's pipeline, which has not started training yet.
RankFunction = Callable[[Pipeline], T]

# In the message of a failed run, these words separate the rank from its error.
FAILURE_SEPARATOR = ' failed: '

_CHECKPOINT_WRITER_MODULE = 'megatron.core.dist_checkpointing.strategies.filesystem_async'
_CPU_HEARTBEAT_SECONDS = 600  # with more ranks than cores, a rank can wait long for its turn
# Linux gives the ports from 32768 upwards to outgoing connections. One of those could take a port between the moment
# when it is found to be free and the moment when rank 0 listens on it.
_PORTS = range(10_000, 29_000)
_PORT_ATTEMPTS = 100


class LocalRanks:
    """Runs all ranks of a job as forks on this machine's CPU. The ranks connect to each other over loopback.

    `verify` uses a subclass that spreads the ranks over several nodes. `decide` and `from_node_0` exist so that the
    same checks work with both classes.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    def run(self, job: Job, function: RankFunction[T]) -> list[T]:
        """Run `function` on every rank, and return the results of this node's ranks. Raise if a rank fails."""
        return self._run_in_forks(job, partial(run_as_rank, job, function, ('attention-probe',)))

    def export(self, flags: Json) -> None:
        """Run `megatron export` with these flags on one rank. Raise if it fails."""
        self._run_in_forks(Job('export', flags), partial(_export_as_rank, flags))

    def _run_in_forks(self, job: Job, rank_main: Callable[[], T]) -> list[T]:
        rendezvous = {'MASTER_ADDR': '127.0.0.1', 'MASTER_PORT': str(free_port())}
        environments = [{**os.environ, **job.rank_variables(rank), **rendezvous} for rank in range(job.world_size)]
        outcomes = processes.run(
            [rank_main] * job.world_size, self.sandbox.log, as_ranks=True, environments=environments
        )

        failure = processes.first_failure(outcomes)
        if not failure:
            return outcomes
        failure.raise_if_package_is_missing()
        if failure.rank_index is None:
            raise SwiftGuardError(f'The ranks{FAILURE_SEPARATOR}{failure.message}')
        raise SwiftGuardError(f'Rank {failure.rank_index} of {job.world_size}{FAILURE_SEPARATOR}{failure.message}')

    def decide(self, value: object, combine: Callable[[list[Any]], T]) -> T:
        """Collect a JSON value from each node, call `combine` on node 0, and return its result on every node."""
        return combine([value])

    def from_node_0(self, compute: Callable[[], T]) -> T:
        """Call `compute` only on node 0, and return its JSON result on every node."""
        return compute()


def run_as_rank(job: Job, function: RankFunction[T], disabled_patches: tuple[str, ...] = ()) -> T:
    """Set this process up as one rank of the job, and return the result of `function`."""
    _prepare_environment(disabled_patches)

    # This must be the first import of Megatron, because ms-swift adapts Megatron to an NPU during this import.
    pipeline_class = job.pipeline_class
    if settings.on_cpu():
        _share_cpu_cores()
    skip_charts()
    small_model.wrap_token_ids()

    args = pipeline_class.args_class(**job.flags)
    return function(pipeline_class(args))


def _export_as_rank(flags: Json) -> None:
    """Set this process up as the only rank of `megatron export`, and run that command."""
    _prepare_environment(('attention-probe',))
    from swift.megatron import MegatronExportArguments, megatron_export_main

    _share_cpu_cores()
    megatron_export_main(MegatronExportArguments(**flags))


def _prepare_environment(disabled_patches: tuple[str, ...]) -> None:
    os.environ.setdefault('CUDA_DEVICE_MAX_CONNECTIONS', '1')  # the `megatron` command sets it too
    # The parent process watches the ranks. A watchdog for each rank would take a large part of a small machine.
    disable_patches('watchdog', 'preemption', *disabled_patches)


def train_only(pipeline: Pipeline) -> None:
    """Run the job as it is. This is the `RankFunction` for a run in which nothing is measured."""
    pipeline.main()


def _share_cpu_cores() -> None:
    """Prepare this rank for a machine that has more ranks than cores."""
    torch.set_num_threads(1)  # idle OpenMP threads spin
    os.environ[settings.HEARTBEAT_TIMEOUT.name] = str(_CPU_HEARTBEAT_SECONDS)
    if sys.platform == 'linux':
        # gloo's threads spin while another thread holds their lock. Under SCHED_BATCH, a thread that wakes up does not
        # preempt the lock's holder.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    fork_the_checkpoint_helper()


def fork_the_checkpoint_helper() -> None:
    """Make Megatron fork the helper process of a rank's first save. A spawned helper would import torch again."""
    if not names.exists(f'{_CHECKPOINT_WRITER_MODULE}:mp'):  # megatron-core 0.21 saves without a helper
        return
    writer: Any = import_module(_CHECKPOINT_WRITER_MODULE)
    writer.mp = Overlay(writer.mp, get_context=lambda _: multiprocessing.get_context('fork'))


def skip_charts() -> None:
    """Stop ms-swift from drawing a PNG for each metric at the end of a run. That takes longer than a small run."""
    from swift.megatron.pipelines.train import sft

    sft.plot_images = lambda *args: None


def free_port() -> int:
    """Return a TCP port that is not in use on this machine."""
    for port in random.SystemRandom().sample(_PORTS, _PORT_ATTEMPTS):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(('', port))
            return port
    raise SwiftGuardError(
        f'No free TCP port was found between {_PORTS[0]} and {_PORTS[-1]}. Allow this process to listen on those ports.'
    )
