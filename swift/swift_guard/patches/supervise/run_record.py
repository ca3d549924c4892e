"""Say which patches a run has: one log line, and its record. These hooks stay active even with every fix off."""

import swift_guard
from swift_guard import record, settings
from swift_guard.cluster import mailbox, node_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patches import PATCHES
from swift_guard.patching import Hooks, source, status
from swift_guard.upstream import Original, Pipeline, T, swift

HOOKS = Hooks(
    'run-record',
    needs={'swift.pipelines': 'SwiftSft', 'torch.distributed.distributed_c10d': '_get_default_store'},
    outside={'same-stack': 'a node gives its facts before it waits for those of the others'},
)


@HOOKS.wraps('swift.pipelines.base:SwiftPipeline.main')
def announce(original: Original[T], self: Pipeline) -> T:
    patches = record.active_patches()
    trains = isinstance(self, swift.pipelines.SwiftSft)
    if is_rank_zero():
        logger.info(
            f'swift-guard {swift_guard.__version__} is active: {len(patches)} patches on, '
            f'profile {settings.PROFILE.get()}; '
            f'device {swift_guard.get_device()}, {record.kernels()} kernels; off: {status.summary_of_off(PATCHES)}.'
        )
        for warning in status.setting_warnings(PATCHES):
            logger.warning(warning)
        if trains and not hasattr(self, 'prepare_trainer'):
            for setting in status.turned_on_settings(PATCHES):
                logger.warning(f'{setting.as_set()} has no effect: only the `megatron` training commands use it.')
    if trains:
        record.write(self.args.output_dir)
        mailbox.leave(mailbox.OUTPUT_DIR, self.args.output_dir)
        node_facts.answer({'versions': record.versions(), 'patches': patches, 'settings': settings.values()})
    source.forget(answers=False)
    return original(self)
