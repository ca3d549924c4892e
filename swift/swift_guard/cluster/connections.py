"""Keep our connections to the rendezvous store within the open-file limit of the process that hosts it.

Unpatched ms-swift holds one connection per rank. Heartbeats, watchdogs and the comparison of ranks each add one, and
every connection is an open file in node 0's launcher. Where they would not all fit, the job runs without them.
"""

import contextlib
import os
import resource
import sys
from typing import NamedTuple

from swift_guard.cluster import identity, mailbox
from swift_guard.log import warn_once

# Open files. A launcher holds about 12 once torchrun has started its store, and about 20 with the quiet console.
_FILES_OF_A_LAUNCHER = 32
_RAISED_LIMIT = 65_536  # open files: enough for 15,000 ranks
_CONNECTIONS_PER_LAUNCHER = 2  # torchrun's own, and ours to the other launchers


class Use(NamedTuple):
    connections: int  # per rank, with the rank's own connection and those of the more important uses
    loss: str  # what a job lacks without it


LAUNCHERS = Use(1, 'SIGTERM to one launcher does not reach the others')
HEARTBEAT = Use(2, 'a node that dies during start-up may not be noticed')
WATCHDOG = Use(3, 'hangs and crashes are not diagnosed, and SIGTERM does not save a checkpoint')
SLOW_RANKS = Use(4, 'slow ranks are not found')


def soft_limit() -> int:
    """Return how many files this process may have open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def raise_soft_limit() -> None:
    """Raise this process's open-file limit as far as the hard limit allows. The ranks inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _RAISED_LIMIT if hard == resource.RLIM_INFINITY else min(hard, _RAISED_LIMIT)
    if wanted > soft_limit():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def limit_needed(use: Use, ranks: int, nodes: int) -> int:
    """Return the open-file limit at which the store has room for this use."""
    return use.connections * ranks + _CONNECTIONS_PER_LAUNCHER * nodes + _FILES_OF_A_LAUNCHER


def have_room_for(use: Use) -> bool:
    """Say whether each rank may open a connection for this use. If not, rank 0 warns of it."""
    ranks = identity.world_size()
    nodes = -(-ranks // int(os.environ.get('LOCAL_WORLD_SIZE', ranks)))
    # Without a launcher of ours to pass on node 0's limit, all nodes are taken to have the same.
    limit = int(mailbox.read(mailbox.STORE_FILE_LIMIT) or soft_limit())
    if ranks == 1 or limit >= limit_needed(use, ranks, nodes):
        return True
    if identity.is_rank_zero():
        warn_once(
            f'Node 0 may open only {limit} files, which is too few for our connections from {ranks} ranks. The job '
            f'goes on, but {use.loss}. Raise `ulimit -n` on node 0 to {limit_needed(SLOW_RANKS, ranks, nodes)} or more.'
        )
    return False
