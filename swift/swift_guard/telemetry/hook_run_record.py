"""run-record: log which patches are on, and write them to swift_guard.json.

Upstream: `SwiftPipeline.main` runs a command, whose flags are saved in args.json.

Problem: nothing there shows whether swift-guard was active, or with which patches and settings. A user could not
tell afterwards how a run was trained.

Fix: before the pipeline runs, rank 0 logs one line. If the command trains, rank 0 also names the fixes that matter for
this job, and writes the run record. Before the first step, it adds the speed options that act in the job. This hook
stays active even with SWIFT_GUARD_DISABLE=all.
"""

from pathlib import Path

import swift_guard
from swift_guard import settings
from swift_guard.audit import live
from swift_guard.cluster import mailbox, node_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import speed_options
from swift_guard.files import read_json
from swift_guard.log import logger
from swift_guard.patching import Hooks, events, registered_patches, source, status
from swift_guard.run import record
from swift_guard.upstream import swift

HOOKS = Hooks(
    'run-record', needs={'swift.pipelines': 'SwiftSft', 'torch.distributed.distributed_c10d': '_get_default_store'}
)


@HOOKS.observer
def _log_active_patches(run: events.PipelineCall) -> None:
    """Log one line about the patches, and warn of settings that have no effect."""
    patches = registered_patches()
    logger.info(
        f'swift-guard {swift_guard.__version__} is active: {len(record.active_patches())} patches on, '
        f'profile {settings.PROFILE.get()}; '
        f'device {swift_guard.get_device()}, {record.kernels()} kernels; off: {status.summary_of_off(patches)}.'
    )
    for warning in status.setting_warnings(patches):
        logger.warning(warning)
    if isinstance(run.pipeline, swift.pipelines.SwiftSft) and not run.is_megatron_training:
        for setting in status.turned_on_settings(patches):
            logger.warning(f'{setting.as_set()} has no effect: only the `megatron` training commands use it.')


@HOOKS.observer
def _report_fixes_that_matter(output_dir: str) -> None:
    """Log which wrong results this job is spared and which it is not, and add both lists to the run record."""
    flags = read_json(Path(output_dir, 'args.json'))
    if flags:
        fixes = live.fixes_for(flags)
        live.log(fixes)
        record.write(output_dir, fixes=fixes)


@HOOKS.acts(events.RUN.before)
def record_the_run(run: events.PipelineCall) -> None:
    """Log the patches, write swift_guard.json, and publish this node's versions and settings to the other nodes.

    An error here must stop the job, so this is not an observer. If the error were ignored, the other nodes would wait
    forever for this node's versions and settings.
    """
    if run.is_megatron_training:
        speed_options.begin_job()
    if is_rank_zero():
        _log_active_patches(run)
    if isinstance(run.pipeline, swift.pipelines.SwiftSft):
        output_dir = run.pipeline.args.output_dir
        record.write(output_dir)
        mailbox.leave(mailbox.OUTPUT_DIR, output_dir)
        node_facts.publish({**record.essentials(), 'implied': settings.implied_by_fast()})
        if is_rank_zero() and run.is_megatron_training:
            _report_fixes_that_matter(output_dir)
    # The patches have been checked against upstream's source by now, so the parsed files can be freed.
    source.forget(answers=False)


@HOOKS.observes(events.READY.after, dispensable=True)
def record_speed_options(ready: events.Ready) -> None:
    """List the speed options that act in this job, if the user has asked for any."""
    if settings.FAST.get() or any(setting.get() for setting in settings.speed_options()):
        record.write(ready.trainer.args.output_dir, speed_options=speed_options.settle())
