"""A rank's heartbeat, kept by a forked process: a thread would fall silent whenever a parser holds the GIL.

Each heartbeat watches the next rank's heartbeat and the job's failure key, so the load on the store grows linearly.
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
from swift_guard.cluster.children import Helper, say
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import Deadline, wait_until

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


class Heartbeat:
    """On a failure anywhere in the job, it leaves a message and sends this rank the ALARM signal."""

    def __init__(self, store: Store, rank: int, world_size: int, *, beating: bool = True) -> None:
        self._store, self._rank, self._next_rank = store, rank, (rank + 1) % world_size
        self._timeout = settings.HEARTBEAT_TIMEOUT.get()
        self._parent = os.getpid()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._process = Helper(self._run, 'heartbeat process') if beating else None

    def message(self) -> str | None:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._reader, MAX_MESSAGE_BYTES).decode(errors='replace')
        return None

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        os.close(self._reader)
        os.close(self._writer)

    def _parent_alive(self) -> bool:
        return os.getppid() == self._parent

    def _run(self) -> None:
        # The store is used from a thread, as a call to a host that lost power never returns.
        self._contact = Deadline(self._timeout)
        self._failure: str | None = None
        talker = threading.Thread(target=self._talk, daemon=True)
        talker.start()
        while talker.is_alive() and self._parent_alive():
            talker.join(0.1)
            if self._contact.passed():
                break
        if self._parent_alive():
            self._raise_alarm(self._failure or LOST_STORE)
        talker.join(2 * BEAT_SECONDS)  # it is telling the other ranks

    def _talk(self) -> None:
        with contextlib.suppress(RuntimeError):  # how torch reports a lost store
            store = self._store.reconnected(self._timeout)
            seen, next_beat = None, Deadline(self._timeout)
            for beat in itertools.count():
                if not self._parent_alive():
                    store.set_once(FAILURE, killed(identity.rank_name()))
                    return
                store.set(f'beat/{self._rank}', [identity.rank_name(), beat])
                # None until that rank arrives and after it has left.
                latest = store.get(f'beat/{self._next_rank}')
                self._contact = Deadline(self._timeout)
                if latest is None or latest != seen:
                    seen, next_beat = latest, Deadline(self._timeout)
                elif next_beat.passed():
                    store.set_once(FAILURE, killed(latest[0]))
                if failure := store.get(FAILURE):
                    self._failure = failure
                    return
                time.sleep(min(BEAT_SECONDS, self._timeout / 4))

    def _raise_alarm(self, message: str) -> NoReturn:
        os.write(self._writer, message.encode()[:MAX_MESSAGE_BYTES])
        os.kill(self._parent, ALARM)
        if not wait_until(lambda: not self._parent_alive(), KILL_AFTER_SECONDS):
            # It is deep in native code, where no signal handler runs.
            say('ERROR', f'{message}\nEnding {identity.rank_name()} (process {self._parent}).')
            os.kill(self._parent, signal.SIGKILL)
        os._exit(0)
