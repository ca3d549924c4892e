"""A rank's heartbeat, kept by a forked process: a thread would fall silent whenever a parser holds the GIL.

Each sentinel watches the next rank's heartbeat and the job's failure key, so the load on the store grows linearly.
"""

import contextlib
import itertools
import os
import signal
import threading
import time
from typing import NoReturn

from swift_guard import settings
from swift_guard.cluster import identity
from swift_guard.cluster.children import Helper
from swift_guard.cluster.store import Store

FAILURE = 'failure'
ALARM = signal.SIGURG  # ignored by default, so one that arrives late does no harm
BEAT_SECONDS = 1.0
KILL_AFTER_SECONDS = 20
MAX_MESSAGE_BYTES = 16_000  # what a pipe holds without a reader
LOST_STORE = (
    'Lost the connection to the rendezvous store on node 0. Rank 0 or its node has probably been killed, '
    "for example for lack of memory. See that node's log."
)


def killed(name: str) -> str:
    return f"{name} is gone: it was killed, for example for lack of memory, or its node is down. See that node's log."


class Sentinel:
    """On a failure anywhere in the job, it leaves a message and sends this rank the ALARM signal."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self._store, self._rank, self._next_rank = store, rank, (rank + 1) % world_size
        self._timeout = settings.HEARTBEAT_TIMEOUT.get()
        self._parent = os.getpid()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._process = Helper(self._run)

    def message(self) -> str | None:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._reader, MAX_MESSAGE_BYTES).decode(errors='replace')
        return None

    def stop(self) -> None:
        self._process.stop()
        os.close(self._reader)
        os.close(self._writer)

    def _parent_alive(self) -> bool:
        return os.getppid() == self._parent

    def _run(self) -> None:
        # The store is used from a thread, as a call to a host that lost power never returns.
        self._last_contact = time.monotonic()
        self._failure: str | None = None
        talker = threading.Thread(target=self._talk, daemon=True)
        talker.start()
        while talker.is_alive() and self._parent_alive():
            talker.join(0.1)
            if time.monotonic() - self._last_contact > self._timeout:
                break
        if self._parent_alive():
            self._raise_alarm(self._failure or LOST_STORE)
        talker.join(2 * BEAT_SECONDS)  # it is telling the other ranks

    def _talk(self) -> None:
        with contextlib.suppress(RuntimeError):  # how torch reports a lost store
            store = self._store.reconnected(self._timeout)
            seen, seen_at = None, time.monotonic()
            for beat in itertools.count():
                if not self._parent_alive():
                    store.set_once(FAILURE, killed(identity.rank_name()))
                    return
                store.set(f'beat/{self._rank}', [identity.rank_name(), beat])
                # None until that rank arrives and after it has left.
                latest = store.get(f'beat/{self._next_rank}')
                self._last_contact = time.monotonic()
                if latest is None or latest != seen:
                    seen, seen_at = latest, self._last_contact
                elif self._last_contact - seen_at > self._timeout:
                    store.set_once(FAILURE, killed(latest[0]))
                if failure := store.get(FAILURE):
                    self._failure = failure
                    return
                time.sleep(min(BEAT_SECONDS, self._timeout / 4))

    def _raise_alarm(self, message: str) -> NoReturn:
        os.write(self._writer, message.encode()[:MAX_MESSAGE_BYTES])
        os.kill(self._parent, ALARM)
        deadline = time.monotonic() + KILL_AFTER_SECONDS
        while self._parent_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        if self._parent_alive():  # deep in native code, where no signal handler runs
            os.write(2, f'[ERROR:swift-guard] {message}\n'.encode())
            os.kill(self._parent, signal.SIGKILL)
        os._exit(0)
