"""A connection to the rendezvous store that never blocks for long, even when the store's host has lost power."""

import os
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from swift_guard.cluster import identity
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import Deadline

T = TypeVar('T')
SECONDS = 10


class LinkDown(Exception):
    """The store has not started yet, or does not answer."""


def connect(seconds: float = SECONDS) -> Any:
    """Needs no process group."""
    import torch.distributed as dist

    if identity.world_size() == 1:
        return dist.HashStore()
    return connect_to(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']), seconds)


def connect_to(host: str, port: int, seconds: float = SECONDS) -> Any:
    import torch.distributed as dist

    socket.create_connection((host, port), seconds).close()  # fails at once, where torch would keep trying
    return dist.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=seconds))


class Link:
    def __init__(self, prefix: str, open_store: Callable[[], Any] = connect) -> None:
        self._prefix, self._open_store = prefix, open_store
        self._store: Store | None = None

    def call(self, function: Callable[[Store], T]) -> T:
        store, self._store = self._store, None
        outcome: list[tuple[Store, T]] = []

        def attempt() -> None:
            try:
                connected = store or Store(self._open_store(), self._prefix)
                outcome.append((connected, function(connected)))
            except (RuntimeError, OSError, KeyError):
                pass

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        deadline = Deadline(SECONDS)
        while thread.is_alive() and not deadline.passed():
            thread.join(0.5)
        if not outcome:
            raise LinkDown
        self._store, result = outcome[0]
        return result
