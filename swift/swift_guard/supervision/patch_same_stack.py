"""same-stack: compare the nodes' library versions, patches and settings before training.

Upstream: `SwiftPipeline.main` starts the run on each node with whatever is installed there, and compares nothing.

Problem: if the nodes differ, their ranks can enter different collectives or compute different results. The job then
hangs or diverges, and no message points to the difference.

Fix: every rank publishes its facts in the rendezvous store (cluster/node_facts.py), and one rank per node compares
them. A difference that would make the job hang or diverge stops it. Any other difference gets a warning.
"""

from swift_guard import SwiftGuardError
from swift_guard.cluster import identity, node_facts
from swift_guard.device import local_rank
from swift_guard.log import logger
from swift_guard.patching import Patch, events
from swift_guard.supervision import stack_differences

PATCH = Patch(
    group='supervision',
    fault='Nodes that run different library versions, patches or settings start anyway, and then hang or diverge.',
    retire_when='ms-swift compares its nodes before it trains.',
    stops_job='The nodes differ in their patches, or in a setting that must be the same on all nodes.',
)


@PATCH.acts(events.RUN.before)
def compare_nodes(run: events.PipelineCall) -> None:
    """Raise on every node if the nodes differ in a way that can hang or corrupt training.

    Warn on rank 0 about any other difference.
    """
    if local_rank() != 0:
        return
    with node_facts.reading_all() as all_facts:
        differences = stack_differences.compare(all_facts)
        # Raise inside the block, which delays the error until the other nodes have read the facts too.
        if differences.error:
            raise SwiftGuardError(differences.error)
    if identity.is_rank_zero():
        for warning in differences.warnings:
            logger.warning(warning)
