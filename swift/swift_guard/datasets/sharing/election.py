"""Who prepares the data: rank 0, and the first rank of each node that cannot use rank 0's files."""

import contextlib
import os
from dataclasses import asdict

from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Meeting
from swift_guard.cluster.waiting import wait_until
from swift_guard.datasets.sources import Sources
from swift_guard.datasets.writer import Writer
from swift_guard.device import local_rank
from swift_guard.upstream import Json

# Short, as every node with a cache of its own waits this out. A node that gives up too soon merely prepares as well.
MARKER_WAIT_SECONDS = 3


def elect(meeting: Meeting, sources: Sources) -> list[int]:
    """Each rank's leader."""
    with contextlib.ExitStack() as stack:
        # Rank 0's writer files serve as markers: new names, which are swept up if it is killed.
        writers = [stack.enter_context(Writer(cache)) for cache in sources.caches] if meeting.rank == 0 else []
        offer = {**asdict(sources), 'markers': [str(writer.path) for writer in writers]}
        offer = meeting.decide(offer if meeting.rank == 0 else None, lambda offers: offers[0])
        leads = meeting.rank == 0 or (local_rank() == 0 and not _can_follow(sources, offer))
        return meeting.decide([identity.node(), leads], _assign)


def _assign(votes: list[tuple[int, bool]]) -> list[int]:
    leaders = {node: rank for rank, (node, leads) in reversed(list(enumerate(votes))) if leads}
    return [leaders.get(node, 0) for node, _ in votes]


def _can_follow(own: Sources, offer: Json) -> bool:
    same_sources = own.names == offer['names'] and own.file_sizes.items() <= offer['file_sizes'].items()
    if not same_sources or not offer['caches'].keys() <= own.caches.keys():
        return False
    return wait_until(lambda: all(map(os.path.exists, offer['markers'])), MARKER_WAIT_SECONDS)
