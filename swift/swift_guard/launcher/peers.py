"""The launchers of a job tell each other of SIGTERM. Otherwise the other nodes would restart, and wait for this one."""

import contextlib
from argparse import Namespace

from swift_guard.cluster import link
from swift_guard.cluster.waiting import wait_until

HEAR_SECONDS = 3


class Peers:
    """`options` are torchrun's. Its other rendezvous backends notice by themselves that a node has left."""

    def __init__(self, options: Namespace) -> None:
        static = options.rdzv_backend == 'static' and not options.standalone and options.nnodes.isdigit()
        self.count = int(options.nnodes) - 1 if static else 0
        endpoint = options.rdzv_endpoint or f'{options.master_addr}:{options.master_port or 29500}'
        host, _, port = endpoint.rpartition(':')
        self._link = link.Link('swift_guard/launchers/', lambda: link.connect_to(host.strip('[]'), int(port)))

    def _stopping(self, joining: int) -> int:
        with contextlib.suppress(link.LinkDown):
            if self.count:
                return self._link.call(lambda store: store.add('stopping', joining))
        return 0

    def any_is_stopping(self) -> bool:
        return self._stopping(0) > 0

    def tell(self) -> None:
        """And stay until they have heard: the store goes down with node 0's launcher."""
        if self._stopping(1):
            wait_until(lambda: not 0 < self._stopping(0) <= self.count, HEAR_SECONDS, 0.1)
