"""A start-up barrier that stops every rank, with the reason, when one rank fails or dies.

Rank 0 may need hours to prepare a dataset while the other ranks wait. A collective is a poor place for that wait. A
short timeout ends a healthy job, and a long timeout leaves the ranks waiting for a rank that has died. So the ranks
wait on the rendezvous store with no time limit, and heartbeats tell a slow rank from a dead one.

    with open_barrier('datasets') as barrier:
        if barrier.rank == 0:
            prepare_the_datasets()
        barrier.wait_for_all()

If anything goes wrong inside the block, every rank leaves it with a SwiftGuardError that names the first failure:

- A rank raises an exception. That rank writes the error and its traceback to the store's failure key.
- A rank is killed. Its heartbeat process outlives it, and writes the failure key.
- A node goes down. The preceding rank's heartbeat process sees the heartbeats stop, and writes the failure key.
- The store goes down. Each heartbeat process notices that by itself.

A waiting rank polls the failure key. A busy rank is interrupted by a signal from its heartbeat process: see
heartbeat.py. A rank is monitored only after it has entered the block.
"""

import contextlib
import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard.cluster import attempt, connections, identity
from swift_guard.cluster.heartbeat import FAILURE_KEY, FAILURE_SIGNAL, LOST_STORE_MESSAGE, MAX_MESSAGE_BYTES, Heartbeat
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import ProcessGroup, T, dist

# The longest time that a process delays its exit, so that the other ranks can still read from the store.
EXIT_DELAY_SECONDS = 10

# Polling starts fast, so that a short wait adds little delay. It then slows down, so that a long wait adds little load.
_FIRST_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.5
_POLL_BACKOFF_FACTOR = 1.5

_MAX_ERROR_CHARACTERS = 2000
_MAX_TRACEBACK_CHARACTERS = MAX_MESSAGE_BYTES // 2


class _RemoteFailure(BaseException):
    """Interrupts this rank after a failure elsewhere in the job. The argument is the failure's message.

    This is not an Exception, because ms-swift's preprocessing catches those, drops the current row and continues.
    """


class Barrier:
    """One rank's handle on a barrier. The ranks can wait at the same barrier several times, in rounds."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self._round_numbers = itertools.count()

    def decide(self, value: object, judge: Callable[[list[Any]], T], waiting: Callable[[], None] | None = None) -> T:
        """Collect one value from every rank, and return rank 0's decision about those values on every rank.

        Args:
            value: This rank's contribution. It must be serializable as JSON.
            judge: Runs on rank 0 only. It gets the values in rank order and returns the decision, also as JSON.
            waiting: Is called repeatedly during the wait, for example to show another rank's progress.
        """
        # Each round has its own keys, so a fast rank cannot overwrite what a slow rank has yet to read.
        round_key = f'round{next(self._round_numbers)}'

        # A rank writes its value before it counts itself. When the count is full, all values are therefore present.
        self.store.set(f'{round_key}/{self.rank}', value)
        arrived_ranks = self.store.add(f'{round_key}/count', 1)
        if arrived_ranks == self.world_size:
            self.store.set(f'{round_key}/complete', True)

        if self.rank == 0:
            self.wait_for(f'{round_key}/complete', waiting)
            values = self.store.get_many([f'{round_key}/{rank}' for rank in range(self.world_size)])
            self.store.set(f'{round_key}/decision', judge(values))

        # Rank 0 reads the decision back too, so that all ranks get the same types from JSON.
        return self.wait_for(f'{round_key}/decision', waiting)

    def wait_for_all(self, waiting: Callable[[], None] | None = None) -> None:
        """Wait until every rank has made this call."""
        self.decide(None, len, waiting)  # a round whose values and decision do not matter

    def wait_for(self, key: str, waiting: Callable[[], None] | None = None) -> Any:
        """Wait until some rank has set the key, and return its value.

        The wait has no time limit. If a rank dies, a heartbeat process sets the failure key, which ends the wait.
        """
        # The sleep must stay in this file: a hang report recognizes a waiting rank by its innermost stack frame.
        poll_seconds = _FIRST_POLL_SECONDS
        while not self.store.has(key):
            failure_message = self.store.get(FAILURE_KEY)
            if failure_message:
                raise _RemoteFailure(failure_message)
            if waiting is not None:
                waiting()
            time.sleep(poll_seconds)
            poll_seconds = min(_MAX_POLL_SECONDS, poll_seconds * _POLL_BACKOFF_FACTOR)
        return self.store.get(key)


@contextlib.contextmanager
def open_barrier(name: str) -> Iterator[Barrier]:
    """Open a barrier for all ranks of the job. Every rank must open the same barriers in the same order."""
    if not has_peers():
        # With a store in memory, callers need no separate code for a job of one rank.
        yield Barrier(Store(dist.HashStore(), ''), rank=0, world_size=1)
        return

    barrier = Barrier(attempt.store(name), dist.get_rank(), dist.get_world_size())
    with watched(barrier):
        yield barrier


@contextlib.contextmanager
def watched(barrier: Barrier) -> Iterator[Barrier]:
    """Monitor the barrier's ranks during the block. If one fails or dies, raise SwiftGuardError on all of them."""
    may_connect = connections.have_room_for(connections.HEARTBEAT)
    heartbeat = Heartbeat(barrier.store, barrier.rank, barrier.world_size, enabled=may_connect)
    try:
        # The signal handler is removed before the `except` clauses run, so the signal cannot interrupt the reporting.
        with _interrupted_by(heartbeat):
            yield barrier
    except _RemoteFailure as interruption:
        failure = SwiftGuardError(_report_failure(barrier, interruption))
        failure.followed = True  # tells the watchdog not to blame this rank
        raise failure from None
    except Exception as error:
        raise SwiftGuardError(_report_failure(barrier, error)) from error
    finally:
        # The heartbeat stops only after the reporting, which hangs if the store's host has lost power. The heartbeat
        # process then ends this rank.
        heartbeat.stop()

    # This comes after `stop`, or one more heartbeat could overwrite it. The rank would then look dead to its monitor.
    heartbeat.mark_rank_as_left()


@contextlib.contextmanager
def _interrupted_by(heartbeat: Heartbeat) -> Iterator[None]:
    """Raise _RemoteFailure inside the block as soon as the heartbeat process signals a failure."""
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread can handle signals. Another thread notices a failure at its next wait.
        yield
        return

    def raise_if_failed(*_: object) -> None:
        message = heartbeat.read_failure()
        if message:  # without a message, the signal came from somewhere else
            raise _RemoteFailure(message)

    previous_handler = signal.signal(FAILURE_SIGNAL, raise_if_failed)
    try:
        yield
    finally:
        # The previous handler is None if native code installed it, and Python cannot restore such a handler.
        signal.signal(FAILURE_SIGNAL, previous_handler or signal.SIG_DFL)


def _report_failure(barrier: Barrier, error: BaseException) -> str:
    """Tell the other ranks about this error, and return the message of the job's first failure."""
    message = _describe_error(error)

    # Several ranks can fail at once. The first message in the store wins, and every rank repeats that one.
    # torch raises RuntimeError if the store is gone. This rank then keeps its own message.
    with contextlib.suppress(RuntimeError):
        message = barrier.store.set_once(FAILURE_KEY, message)

    if local_rank() == 0:
        logger.error(message)

    # torchrun shuts the store down when the first rank on node 0 exits. A rank that had not read the message by then
    # could report only a lost connection, so wait until all have read it. A dead rank never does, hence the limit.
    with contextlib.suppress(RuntimeError):
        barrier.store.add('heard', 1)
        wait_until(lambda: barrier.store.count('heard') >= barrier.world_size, EXIT_DELAY_SECONDS)
    return message


def _describe_error(error: BaseException) -> str:
    """Return the message that the other ranks show for this rank's error."""
    from torch.distributed import DistNetworkError, DistStoreError

    if isinstance(error, (DistNetworkError, DistStoreError)):
        return LOST_STORE_MESSAGE
    if isinstance(error, _RemoteFailure):
        return str(error)
    if isinstance(error, SwiftGuardError):
        # swift-guard's own errors give the cause and the remedy, so they need no traceback.
        return f'{error} (Reported by {identity.rank_name()}.)'[:MAX_MESSAGE_BYTES]

    summary = f'{type(error).__name__}: {str(error)[:_MAX_ERROR_CHARACTERS]}'
    innermost_frames = ''.join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARACTERS:]
    return f'{identity.rank_name()} failed with {summary}\nTraceback of that rank:\n{innermost_frames}'


def has_peers() -> bool:
    """Return whether this process has joined a real process group with other ranks.

    `swift-guard plan` uses torch's fake process group, whose other ranks do not exist.
    """
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != 'fake'


def all_gather_objects(value: T, group: ProcessGroup | None = None) -> list[T]:
    """Return every rank's value, in rank order.

    This is an ordinary collective with no monitoring. Use it only where all ranks are known to arrive together.
    """
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def first_of_all_ranks(reason: str | None) -> str | None:
    """Return the reason of the lowest rank that has one, or None. All ranks must call this together."""
    if not has_peers():
        return reason
    return next(filter(None, all_gather_objects(reason)), None)
