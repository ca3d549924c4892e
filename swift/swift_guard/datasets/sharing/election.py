"""Choose the leaders: rank 0, and the first rank of each node that cannot use rank 0's files.

Equal paths do not prove that two nodes share a cache, because each node may have a local disk at that path. So rank 0
creates a marker file in each of its caches, and every other node looks for it. The user has nothing to configure.
"""

import contextlib
import os
from dataclasses import asdict

from swift_guard.cluster import identity
from swift_guard.cluster.barrier import Barrier
from swift_guard.cluster.waiting import wait_until
from swift_guard.datasets.sources import DataSources
from swift_guard.datasets.writer import CacheWriter
from swift_guard.device import local_rank
from swift_guard.upstream import Json

# How long a node looks for rank 0's markers. The wait is short, because a node with its own cache always spends all of
# it. A node that gives up too early does no harm: it only prepares the data a second time.
MARKER_WAIT_SECONDS = 3


def elect_leaders(barrier: Barrier, sources: DataSources) -> list[int]:
    """Return the leader of each rank, indexed by rank. A leader's entry is its own rank."""
    # The markers must exist until every node has voted, which is when the second `decide` returns.
    with contextlib.ExitStack() as markers:
        announcement = None
        if barrier.rank == 0:
            # A writer's journal makes a good marker: its name is new, and the next job deletes it if rank 0 is killed.
            writers = [markers.enter_context(CacheWriter(cache)) for cache in sources.caches]
            announcement = {**asdict(sources), 'markers': [str(writer.path) for writer in writers]}
        # Every rank receives rank 0's announcement.
        rank_zero = barrier.decide(announcement, lambda announcements: announcements[0])

        if barrier.rank == 0:
            is_leader = True
        elif local_rank() == 0:
            is_leader = not _can_use_files_of_rank_zero(sources, rank_zero)
        else:
            is_leader = False
        return barrier.decide([identity.node(), is_leader], _assign_leaders)


def _can_use_files_of_rank_zero(sources: DataSources, rank_zero: Json) -> bool:
    """Tell whether this node names the same data as rank 0, and sees the caches that rank 0 writes to."""
    if sources.names != rank_zero['names']:
        return False
    # Each local file of this node must have the same size on rank 0.
    if not sources.file_sizes.items() <= rank_zero['file_sizes'].items():
        return False
    # Each cache of rank 0 must be a cache of this node too.
    if not rank_zero['caches'].keys() <= sources.caches.keys():
        return False

    def markers_are_visible() -> bool:
        return all(os.path.exists(marker) for marker in rank_zero['markers'])

    return wait_until(markers_are_visible, MARKER_WAIT_SECONDS)


def _assign_leaders(votes: list[tuple[int, bool]]) -> list[int]:
    """Give each rank the leader of its node, or rank 0 if its node has none. `votes[rank]` is (node, is_leader)."""
    leader_of_node: dict[int, int] = {}
    for rank, (node, is_leader) in enumerate(votes):
        if is_leader:
            leader_of_node.setdefault(node, rank)
    return [leader_of_node.get(node, 0) for node, _ in votes]
