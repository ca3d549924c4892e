"""Say that a run is patched: one log line, and its record. It holds even with every fix switched off."""

import swift_guard
from swift_guard import record, settings
from swift_guard.cluster import mailbox, node_facts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Hooks
from swift_guard.upstream import Original, Pipeline, T, swift

HOOKS = Hooks(
    'run-record',
    needs={'swift.pipelines': 'SwiftSft', 'torch.distributed.distributed_c10d': '_get_default_store'},
    outside={'same-stack': 'a node gives its facts before it waits for those of the others'},
)


@HOOKS.wraps('swift.pipelines.base:SwiftPipeline.main')
def announce(original: Original[T], self: Pipeline) -> T:
    patches = record.active_patches()
    if is_rank_zero():
        for warning in settings.unknown_variables():
            logger.warning(warning)
        off = ', '.join(sorted(settings.DISABLE.get())) or 'none'
        logger.info(
            f'swift-guard {swift_guard.__version__} is active: {len(patches)} patches on, off: {off}; '
            f'device {swift_guard.get_device()}, {record.kernels()} kernels.'
        )
    if isinstance(self, swift.pipelines.SwiftSft):
        record.write(self.args.output_dir)
        mailbox.leave(mailbox.OUTPUT_DIR, self.args.output_dir)
        node_facts.answer({'versions': record.versions(), 'patches': patches, 'settings': settings.values()})
    return original(self)
