"""A connection to the rendezvous store whose calls have a time limit.

When the store's host loses power, nothing closes the connection, and a call through torch never returns. `Link` makes
each call in a thread, and abandons that thread if the call takes too long.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta

from swift_guard.cluster import identity
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.upstream import T, dist

TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.5


class LinkDown(Exception):
    """The store has not started yet, or does not answer."""


def connect(seconds: float = TIMEOUT_SECONDS) -> 'dist.Store':
    """Open a new connection to the job's store, without a process group. A job of one rank gets a store in memory."""
    if identity.world_size() == 1:
        return dist.HashStore()
    return connect_to(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']), seconds)


def connect_to(host: str, port: int, seconds: float = TIMEOUT_SECONDS) -> 'dist.Store':
    """Open a new connection to the store at this address."""
    # If nothing listens there, a plain socket fails at once, whereas torch would keep trying.
    socket.create_connection((host, port), seconds).close()
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))


class Link:
    """Calls the store with a time limit. The link connects at its first call, and again after a call has failed."""

    def __init__(self, prefix: str, open_store: Callable[[], 'dist.Store'] = connect) -> None:
        self._prefix = prefix
        self._open_store = open_store
        self._store: Store | None = None

    @classmethod
    def over(cls, store: Store) -> 'Link':
        """Return a link that uses an existing connection."""
        return cls(store.prefix, lambda: store.raw)

    def call(self, function: Callable[[Store], T]) -> T:
        """Return `function(store)`. Raise LinkDown if that fails, or takes longer than TIMEOUT_SECONDS."""
        # Take the connection out, and put it back only after a success. An abandoned thread may still be using it.
        existing_store = self._store
        self._store = None

        # The thread writes only to these two objects. If it finishes late, it cannot disturb a later call.
        finished = threading.Event()
        outcome: list[tuple[Store, T]] = []

        def call_in_thread() -> None:
            # torch raises RuntimeError and the socket OSError. KeyError means that the store's address is not set.
            with contextlib.suppress(RuntimeError, OSError, KeyError):
                store = existing_store or Store(self._open_store(), self._prefix)
                outcome.append((store, function(store)))
            finished.set()

        threading.Thread(target=call_in_thread, daemon=True).start()
        # Wait in short pieces, so that time during which the job is suspended does not count.
        wait_until(lambda: finished.wait(_POLL_SECONDS), TIMEOUT_SECONDS, pause=0)
        if not outcome:
            raise LinkDown
        self._store, result = outcome[0]
        return result
