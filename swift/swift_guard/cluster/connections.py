"""Keep the connections to the rendezvous store within the open-file limit of the process that hosts the store.

Unpatched ms-swift holds one connection per rank. Heartbeats, watchdogs and the search for slow ranks each add one, and
every connection is an open file in node 0's launcher. If they do not all fit, the job runs without those that do not.
"""

import contextlib
import math
import os
import resource
import sys
from typing import NamedTuple

from swift_guard.cluster import identity, mailbox
from swift_guard.log import warn_once

# Open files. A launcher holds about 12 once torchrun has started its store, and about 20 with the quiet console.
_LAUNCHER_OPEN_FILES = 32
_RAISED_LIMIT = 65_536  # open files: enough for 15,000 ranks
_CONNECTIONS_PER_LAUNCHER = 2  # torchrun's connection, and the one in supervision/launcher/peers.py


class Use(NamedTuple):
    """A feature that needs connections to the store."""

    connections: int  # per rank, including the rank's own connection and those of the more important features
    consequence: str  # what the job loses without the feature


# The most important feature comes first.
LAUNCHERS = Use(1, "SIGTERM to one node's launcher does not reach the other nodes")
HEARTBEAT = Use(2, 'a node that dies during start-up may not be noticed')
WATCHDOG = Use(3, 'hangs and crashes are not diagnosed, and SIGTERM does not save a checkpoint')
SLOW_RANKS = Use(4, 'slow ranks are not detected')


def soft_limit() -> int:
    """Return how many files this process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit


def raise_soft_limit() -> None:
    """Raise this process's open-file limit as far as the hard limit allows. The ranks inherit the new limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _RAISED_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(hard_limit, _RAISED_LIMIT)
    if new_limit > soft_limit():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def limit_needed(use: Use, ranks: int, nodes: int) -> int:
    """Return the open-file limit that node 0 needs, so that the store can accept this feature's connections."""
    return use.connections * ranks + _CONNECTIONS_PER_LAUNCHER * nodes + _LAUNCHER_OPEN_FILES


def have_room_for(use: Use) -> bool:
    """Return whether every rank may open a connection for this feature. If not, rank 0 logs a warning."""
    ranks = identity.world_size()
    ranks_per_node = int(os.environ.get('LOCAL_WORLD_SIZE', ranks))
    nodes = math.ceil(ranks / ranks_per_node)
    # swift-guard's launcher passes on node 0's limit. Without that launcher, assume that all nodes have the same limit.
    limit = int(mailbox.read(mailbox.STORE_FILE_LIMIT) or soft_limit())
    if ranks == 1 or limit >= limit_needed(use, ranks, nodes):
        return True

    if identity.is_rank_zero():
        limit_for_all_features = limit_needed(SLOW_RANKS, ranks, nodes)
        warn_once(
            f"Node 0 may open only {limit} files, which is too few for swift-guard's connections from {ranks} ranks. "
            f'The job continues, but {use.consequence}. '
            f'Raise `ulimit -n` on node 0 to {limit_for_all_features} or more.'
        )
    return False
