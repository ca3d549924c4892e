"""Run upstream's trainer on forked ranks that meet on loopback."""

import json
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Overlay
from swift_guard.preflight import forks
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import shrink
from swift_guard.preflight.sandbox import switch_off
from swift_guard.upstream import Json, Pipeline, torch


def fork_the_checkpoint_helper() -> None:
    """Megatron would spawn one for a rank's first save, which imports torch all over again."""
    writer: Any = import_module('megatron.core.dist_checkpointing.strategies.filesystem_async')
    writer.mp = Overlay(writer.mp, get_context=lambda _: multiprocessing.get_context('fork'))


def skip_charts() -> None:
    """Upstream ends every run by drawing a PNG for each metric, which takes longer than a tiny run."""
    from swift.megatron.pipelines.train import sft

    sft.plot_images = lambda *args: None


def _rank(job: Job, rank: int, port: int, work: Callable[[Pipeline], None]) -> None:
    torch.set_num_threads(1)  # idle OpenMP threads spin, and there are more ranks than cores
    os.environ.update(job.rank_variables(rank), MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port))
    os.environ[settings.HEARTBEAT_TIMEOUT.name] = '600'
    # The parent watches, and a watchdog for each rank would take a good part of a small machine.
    switch_off('watchdog', 'preemption')
    if sys.platform == 'linux':
        # gloo's threads spin while another holds their lock, so waking one must not interrupt the holder.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    fork_the_checkpoint_helper()
    skip_charts()
    shrink.fold_the_vocabulary()
    work(job.pipeline(job.pipeline.args_class(**job.flags)))


def run(job: Job, work: Callable[[Pipeline], None], log: Path) -> None:
    """`work` gets each rank's pipeline."""
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = probe.getsockname()[1]
    ranks = [partial(_rank, job, rank, port, work) for rank in range(job.world_size)]
    if failure := forks.first_failure(forks.run(ranks, log, as_ranks=True)):
        raise SwiftGuardError(f'Rank {failure.index} of {job.world_size} failed: {failure.message}')


def train(job: Job, output_dir: Path, log: Path, *, saving: bool = True) -> list[Json]:
    """What it logged."""

    def main(pipeline: Pipeline) -> None:
        from swift.megatron.trainers.base import BaseMegatronTrainer

        if not saving:
            BaseMegatronTrainer.save_checkpoint = lambda self: None
        pipeline.main()

    run(job.changed(output_dir=str(output_dir)), main, log)
    return [json.loads(line) for line in (output_dir / 'logging.jsonl').read_text().splitlines()]


def save_random_weights(pipeline: Pipeline, folder: Path, *, adapter: bool) -> None:
    """Through the bridge, which knows every architecture's names, and its MTP layers."""
    from swift.megatron.model import get_mcore_model
    from swift.megatron.utils import prepare_mcore_model

    args = pipeline.args
    models = get_mcore_model(args, pipeline.template.config)
    if adapter:
        prepare_mcore_model(args, models[0])
    torch.manual_seed(0)
    for parameter in models[0].parameters():
        if parameter.ndim > 1:  # large enough for every layer to leave its mark on the loss
            parameter.data.normal_(std=0.1)
    models[0].config.bridge.save_weights(models, str(folder), peft_format=adapter)
    if adapter:
        (folder / 'adapter_config.json').write_text('{}')  # the job's own flags say the rest
