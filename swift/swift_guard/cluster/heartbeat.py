"""The process that notices dead ranks while the job is inside a barrier (see barrier.py).

Each rank forks one heartbeat process. A thread would not work, because a dataset parser can hold the GIL for a long
time, and the rank would then look dead. About once per second, the process does three things:

1. It writes a new heartbeat for its own rank to the store.
2. It checks that the next rank's heartbeat still changes. The ranks form a ring, in which the last rank monitors
   rank 0. The load on the store therefore grows only linearly with the number of ranks.
3. It reads the failure key, which any rank or heartbeat process may set.

After a failure, the process writes the message to a pipe and sends its rank a signal, whose handler raises an error.
A rank that does not react is killed.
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
from swift_guard.cluster.children import Helper, write_log
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import Deadline, wait_until

# The store key that holds the message of the job's first failure.
FAILURE_KEY = 'failure'
# A process ignores SIGURG by default, so the signal is harmless before and after the barrier has its handler installed.
FAILURE_SIGNAL = signal.SIGURG

HEARTBEAT_INTERVAL_SECONDS = 1.0
# The time that a rank gets to react to FAILURE_SIGNAL.
KILL_AFTER_SECONDS = 20
# A message of this size fits in a pipe's buffer, so the write returns even if the rank never reads it.
MAX_MESSAGE_BYTES = 16_000
_MIN_HEARTBEATS_PER_TIMEOUT = 4
_POLL_SECONDS = 0.1

# These two messages must not say "out of memory". The watchdog blames a rank whose error contains those words.
LOST_STORE_MESSAGE = (
    'Lost the connection to the rendezvous store on node 0. Rank 0 or its node has probably been killed, '
    "for example for lack of memory. See that node's log."
)
_DEAD_RANK_MESSAGE = (
    '{rank_name} has stopped responding. The rank may have been killed, for example for lack of memory, '
    "or its node may be down or unreachable. See that node's log."
)


def _heartbeat_key(rank: int) -> str:
    return f'beat/{rank}'


class Heartbeat:
    """Forks the heartbeat process for this rank, and gives the rank access to it.

    With `enabled=False`, no process is forked. The barrier then still reports exceptions, but not dead ranks.
    """

    def __init__(self, store: Store, rank: int, world_size: int, *, enabled: bool = True) -> None:
        self._store = store
        self._rank = rank
        self._next_rank = (rank + 1) % world_size
        self._timeout = settings.HEARTBEAT_TIMEOUT.get()
        self._rank_pid = os.getpid()

        # The pipe carries a failure's message to the rank. The rank reads it in a signal handler, which must not block.
        self._message_reader, self._message_writer = os.pipe()
        os.set_blocking(self._message_reader, False)

        # Fork last: the new process sees only the attributes that exist by now.
        self._process: Helper | None = None
        if enabled:
            self._process = Helper(self._run, 'heartbeat process')

    # The following methods run in the rank.

    def read_failure(self) -> str | None:
        """Return the failure message from the heartbeat process, or None if it has sent none."""
        try:
            message = os.read(self._message_reader, MAX_MESSAGE_BYTES)
        except BlockingIOError:
            return None
        return message.decode(errors='replace')

    def stop(self) -> None:
        """End the heartbeat process and close the pipe."""
        if self._process is not None:
            self._process.stop()
        os.close(self._message_reader)
        os.close(self._message_writer)

    def mark_rank_as_left(self) -> None:
        """Tell the rank that monitors this one that it has left the barrier, and will send no more heartbeats."""
        self._store.set(_heartbeat_key(self._rank), None)

    # The following methods run in the heartbeat process.

    def _run(self) -> None:
        """Monitor the job until something fails, and then interrupt the rank. In a healthy job, `stop` ends this."""
        self._store_deadline = Deadline(self._timeout)  # the thread renews it whenever the store answers
        self._failure_message: str | None = None

        # A call to a store whose host has lost power never returns. So a second thread makes all calls to the store,
        # and this thread stays free to notice the timeout.
        store_thread = threading.Thread(target=self._run_store_thread, daemon=True)
        store_thread.start()
        while store_thread.is_alive() and self._rank_is_alive():
            store_thread.join(_POLL_SECONDS)
            if self._store_deadline.passed():
                break

        if self._rank_is_alive():
            # Without a message, the thread has either lost its connection or is stuck in a call.
            self._interrupt_rank(self._failure_message or LOST_STORE_MESSAGE)

        # The rank has died. The thread may be asleep, and needs time to wake up and to tell the other ranks.
        store_thread.join(2 * HEARTBEAT_INTERVAL_SECONDS)

    def _rank_is_alive(self) -> bool:
        # The kernel gives a process a new parent as soon as its parent dies.
        return os.getppid() == self._rank_pid

    def _run_store_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # torch raises RuntimeError when the connection is lost
            self._exchange_heartbeats(self._store.reconnected(self._timeout))

    def _exchange_heartbeats(self, store: Store) -> None:
        """Send this rank's heartbeats and check the next rank's heartbeats, until there is a failure."""
        previous_heartbeat = None
        next_rank_deadline = Deadline(self._timeout)

        for number in itertools.count():
            if not self._rank_is_alive():
                store.set_once(FAILURE_KEY, _DEAD_RANK_MESSAGE.format(rank_name=identity.rank_name()))
                return

            # A heartbeat is a counter, not a time, so the nodes' clocks need not agree.
            store.set(_heartbeat_key(self._rank), [identity.rank_name(), number])
            heartbeat = store.get(_heartbeat_key(self._next_rank))
            self._store_deadline = Deadline(self._timeout)

            # The heartbeat is None before the next rank enters the barrier and after it leaves. Neither is a failure.
            if heartbeat is None or heartbeat != previous_heartbeat:
                previous_heartbeat = heartbeat
                next_rank_deadline = Deadline(self._timeout)
            elif next_rank_deadline.passed():
                next_rank_name, _ = heartbeat
                store.set_once(FAILURE_KEY, _DEAD_RANK_MESSAGE.format(rank_name=next_rank_name))

            # Read the key even after setting it: an earlier failure on another rank takes precedence.
            failure_message = store.get(FAILURE_KEY)
            if failure_message:
                self._failure_message = failure_message
                return

            time.sleep(min(HEARTBEAT_INTERVAL_SECONDS, self._timeout / _MIN_HEARTBEATS_PER_TIMEOUT))

    def _interrupt_rank(self, message: str) -> NoReturn:
        """Make the rank raise an error with this message, and kill the rank if it does not react."""
        # Write before signalling. The handler ignores a signal that comes without a message.
        os.write(self._message_writer, message.encode()[:MAX_MESSAGE_BYTES])
        os.kill(self._rank_pid, FAILURE_SIGNAL)

        # A rank that reacts calls `stop`, which ends this process during the wait. A rank that is busy in native code
        # cannot react, because Python runs signal handlers only between bytecodes.
        rank_has_exited = wait_until(lambda: not self._rank_is_alive(), KILL_AFTER_SECONDS)
        if not rank_has_exited:
            write_log(
                'ERROR',
                f'{message}\nEnding {identity.rank_name()} (process {self._rank_pid}), '
                f'because it did not stop within {KILL_AFTER_SECONDS} s.',
            )
            os.kill(self._rank_pid, signal.SIGKILL)
        os._exit(0)
