"""What the launchers of a job tell each other through the rendezvous store.

They pass on SIGTERM, or the other nodes would restart and wait for this one. Node 0 also gives its open-file limit, so
that the ranks of all nodes come to the same decision on how many connections they may open.
"""

import contextlib
from argparse import Namespace

from swift_guard.cluster import connections, link, mailbox
from swift_guard.cluster.waiting import wait_until

HEAR_SECONDS = 3
_USUAL_RANKS_PER_NODE = 8  # for a --nproc-per-node that is not a number, such as `gpu`


class Peers:
    """`options` are torchrun's. Its other rendezvous backends notice by themselves that a node has left."""

    def __init__(self, options: Namespace) -> None:
        static = options.rdzv_backend == 'static' and not options.standalone and options.nnodes.isdigit()
        self.count = int(options.nnodes) - 1 if static else 0
        self._options = options
        self._knows_the_limit = False
        self._link = self._new_link()

    def _new_link(self) -> link.Link:
        options = self._options
        endpoint = options.rdzv_endpoint or f'{options.master_addr}:{options.master_port or 29500}'
        host, _, port = endpoint.rpartition(':')
        return link.Link('swift_guard/launchers/', lambda: link.connect_to(host.strip('[]'), int(port)))

    def share_the_file_limit(self) -> None:
        """Pass node 0's open-file limit on to this node's ranks. Call it repeatedly: the store may not be up yet."""
        if self._knows_the_limit or not self.count:
            return
        limit = None
        with contextlib.suppress(link.LinkDown):
            if self._options.node_rank == 0:
                limit = self._link.call(lambda store: store.set_once('file-limit', connections.soft_limit()))
            else:
                limit = self._link.call(lambda store: store.get('file-limit'))
        if limit is None:
            return
        mailbox.leave(mailbox.STORE_FILE_LIMIT, str(limit))
        self._knows_the_limit = True
        if not self._has_room_to_stay(limit):
            self.count = 0
            self._link = self._new_link()  # closes the connection

    def _has_room_to_stay(self, limit: int) -> bool:
        """Say whether the store can hold the launchers' connections beside the one that each rank must have."""
        nodes = self.count + 1
        per_node = str(self._options.nproc_per_node)
        ranks = nodes * (int(per_node) if per_node.isdigit() else _USUAL_RANKS_PER_NODE)
        return limit >= connections.limit_needed(connections.LAUNCHERS, ranks, nodes)

    def _stopping(self, joining: int) -> int:
        with contextlib.suppress(link.LinkDown):
            if self.count:
                return self._link.call(lambda store: store.add('stopping', joining))
        return 0

    def any_is_stopping(self) -> bool:
        return self._stopping(0) > 0

    def tell(self) -> None:
        """Tell the others of SIGTERM, and stay until they have heard: the store goes down with node 0's launcher."""
        if self._stopping(1):
            wait_until(lambda: not 0 < self._stopping(0) <= self.count, HEAR_SECONDS, 0.1)
