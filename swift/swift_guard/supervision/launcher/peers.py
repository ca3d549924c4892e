"""What the launchers of a job's nodes tell each other through the rendezvous store.

- SIGTERM. If only one node stopped, the other nodes would restart their ranks and wait for that node.
- Node 0's open-file limit, so that the ranks of all nodes agree on how many connections they may open.
"""

import contextlib
from argparse import Namespace

from swift_guard.cluster import connections, link, mailbox
from swift_guard.cluster.waiting import wait_until

# The longest time that a stopping launcher waits for the other launchers to notice.
ANNOUNCE_SECONDS = 3
_POLL_SECONDS = 0.1
_DEFAULT_MASTER_PORT = 29500  # torchrun's default
_USUAL_RANKS_PER_NODE = 8  # assumed for a --nproc-per-node that is not a number, such as `gpu`


class Peers:
    """This launcher's connection to the other launchers. `options` are torchrun's parsed arguments."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._file_limit_is_shared = False
        self._link = self._new_link()

        # Only the static rendezvous needs this class. torchrun's other backends notice by themselves when a node
        # leaves. With a count of 0, the methods do nothing.
        self._peer_count = 0
        if options.rdzv_backend == 'static' and not options.standalone and options.nnodes.isdigit():
            self._peer_count = int(options.nnodes) - 1

    def _new_link(self) -> link.Link:
        options = self._options
        endpoint = options.rdzv_endpoint
        if not endpoint:
            endpoint = f'{options.master_addr}:{options.master_port or _DEFAULT_MASTER_PORT}'
        host, _, port = endpoint.rpartition(':')
        host = host.strip('[]')  # an IPv6 address is written in brackets
        return link.Link('swift_guard/launchers/', lambda: link.connect_to(host, int(port)))

    def share_file_limit(self) -> None:
        """Pass node 0's open-file limit on to this node's ranks. Call this repeatedly: the store may not be up yet."""
        if self._file_limit_is_shared or not self._peer_count:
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
        self._file_limit_is_shared = True
        if not self._launcher_connections_fit(limit):
            # The ranks need the room. Dropping the old link closes its connection, and the new link never connects.
            self._peer_count = 0
            self._link = self._new_link()

    def _launcher_connections_fit(self, limit: int) -> bool:
        """Return whether the store can hold the launchers' connections in addition to the one that each rank needs."""
        nodes = self._peer_count + 1
        nproc_per_node = str(self._options.nproc_per_node)
        ranks_per_node = int(nproc_per_node) if nproc_per_node.isdigit() else _USUAL_RANKS_PER_NODE
        return limit >= connections.limit_needed(connections.LAUNCHERS, nodes * ranks_per_node, nodes)

    def any_is_stopping(self) -> bool:
        """Return whether any launcher has announced that it is stopping."""
        return self._add_to_stopping_count(0) > 0

    def announce_stop(self) -> None:
        """Tell the other launchers that this one is stopping, and wait until they are all stopping too.

        The wait is necessary because the store shuts down when node 0's launcher exits.
        """
        if not self._add_to_stopping_count(1):
            return

        def all_are_stopping() -> bool:
            stopping_count = self._add_to_stopping_count(0)
            store_is_gone = stopping_count == 0
            return store_is_gone or stopping_count > self._peer_count

        wait_until(all_are_stopping, ANNOUNCE_SECONDS, _POLL_SECONDS)

    def _add_to_stopping_count(self, amount: int) -> int:
        """Add to the number of stopping launchers, and return it. Return 0 if there is no peer or no store."""
        if not self._peer_count:
            return 0
        try:
            return self._link.call(lambda store: store.add('stopping', amount))
        except link.LinkDown:
            return 0
