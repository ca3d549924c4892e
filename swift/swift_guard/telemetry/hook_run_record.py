"""Say which patches a run has: one log line, and its record. These hooks stay active even with every fix off."""

import swift_guard
from swift_guard import settings
from swift_guard.cluster import mailbox, node_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Hooks, events, registered_patches, source, status
from swift_guard.run import record
from swift_guard.upstream import swift

HOOKS = Hooks(
    'run-record', needs={'swift.pipelines': 'SwiftSft', 'torch.distributed.distributed_c10d': '_get_default_store'}
)


@HOOKS.observer
def _log_the_patches(run: events.PipelineCall) -> None:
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


@HOOKS.acts(events.RUN.before)
def announce(run: events.PipelineCall) -> None:
    """Answer the other nodes too. That is why this is no observer: they would wait for a missing answer."""
    if is_rank_zero():
        _log_the_patches(run)
    if isinstance(run.pipeline, swift.pipelines.SwiftSft):
        output_dir = run.pipeline.args.output_dir
        record.write(output_dir)
        mailbox.leave(mailbox.OUTPUT_DIR, output_dir)
        facts = {'versions': record.versions(), 'patches': record.active_patches(), 'settings': settings.values()}
        node_facts.answer(facts)
    source.forget(answers=False)
