from swift_guard import SwiftGuardError
from swift_guard.cluster import identity, node_facts
from swift_guard.device import local_rank
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.supervision import stack_differences

PATCH = Patch(
    group='supervision',
    fault='Nodes that run different library versions, patches or settings start anyway, and then hang or diverge.',
    retire_when='ms-swift compares its nodes.',
    stops_job='The nodes differ in their patches, or in a setting that must agree.',
)


@PATCH.acts(events.RUN.before)
def compare_nodes(run: events.PipelineCall) -> None:
    if local_rank() != 0:
        return
    with node_facts.answers() as answers:
        fault, warnings = stack_differences.between(answers)
        if fault:
            raise SwiftGuardError(fault)
    if identity.is_rank_zero():
        for warning in warnings:
            logger.warning(warning)
