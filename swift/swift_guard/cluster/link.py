"""A connection to the rendezvous store that never blocks for long, even when the store's host has lost power."""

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

SECONDS = 10


class LinkDown(Exception):
    """The store has not started yet, or does not answer."""


def connect(seconds: float = SECONDS) -> 'dist.Store':
    """Needs no process group."""
    if identity.world_size() == 1:
        return dist.HashStore()
    return connect_to(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']), seconds)


def connect_to(host: str, port: int, seconds: float = SECONDS) -> 'dist.Store':
    socket.create_connection((host, port), seconds).close()  # fails at once, where torch would keep trying
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))


class Link:
    def __init__(self, prefix: str, open_store: Callable[[], 'dist.Store'] = connect) -> None:
        self._prefix, self._open_store = prefix, open_store
        self._store: Store | None = None

    @classmethod
    def over(cls, store: Store) -> 'Link':
        """Put the time limit on a connection that exists already."""
        return cls(store.prefix, lambda: store.raw)

    def call(self, function: Callable[[Store], T]) -> T:
        store, self._store, done = self._store, None, threading.Event()
        outcome: list[tuple[Store, T]] = []

        def attempt() -> None:
            with contextlib.suppress(RuntimeError, OSError, KeyError):
                connected = store or Store(self._open_store(), self._prefix)
                outcome.append((connected, function(connected)))
            done.set()

        threading.Thread(target=attempt, daemon=True).start()
        wait_until(lambda: done.wait(0.5), SECONDS, 0)
        if not outcome:
            raise LinkDown
        self._store, result = outcome[0]
        return result
