"""A stretch of start-up that all ranks pass together. If one fails or dies in it, all stop with its reason."""

import contextlib
import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard.cluster import attempt, connections, identity
from swift_guard.cluster.heartbeat import ALARM, FAILURE, LOST_STORE, MAX_MESSAGE_BYTES, Heartbeat
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.device import local_rank
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import ProcessGroup, T, dist

FAREWELL_SECONDS = 10


class _Interrupted(BaseException):
    """Not an Exception: upstream drops a row that raises one, and carries on."""


class Meeting:
    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self._rounds = itertools.count()

    def decide(self, value: object, judge: Callable[[list[Any]], T], waiting: Callable[[], None] | None = None) -> T:
        """Every rank gives a JSON value. Rank 0 judges them, in rank order, and every rank gets its decision."""
        key = f'round{next(self._rounds)}'
        self.store.set(f'{key}/{self.rank}', value)
        if self.store.add(f'{key}/count', 1) == self.world_size:
            self.store.set(f'{key}/complete', True)
        if self.rank == 0:
            self.wait_for(f'{key}/complete', waiting)
            values = self.store.get_many([f'{key}/{rank}' for rank in range(self.world_size)])
            self.store.set(f'{key}/decision', judge(values))
        return self.wait_for(f'{key}/decision', waiting)

    def barrier(self, waiting: Callable[[], None] | None = None) -> None:
        self.decide(None, len, waiting)

    def wait_for(self, key: str, waiting: Callable[[], None] | None = None) -> Any:
        """No time limit: the heartbeat processes end the wait if a rank dies."""
        pause = 0.002
        while not self.store.has(key):
            if failure := self.store.get(FAILURE):
                raise _Interrupted(failure)
            if waiting:
                waiting()
            time.sleep(pause)
            pause = min(0.5, pause * 1.5)
        return self.store.get(key)

    def _fail(self, error: BaseException) -> str:
        """Tell the others, and stay until they have heard: torchrun takes the store down with the first exit."""
        from torch.distributed import DistNetworkError, DistStoreError

        message = LOST_STORE if isinstance(error, (DistNetworkError, DistStoreError)) else _describe(error)
        with contextlib.suppress(RuntimeError):
            message = self.store.set_once(FAILURE, message)
        if local_rank() == 0:
            logger.error(message)
        with contextlib.suppress(RuntimeError):
            self.store.add('heard', 1)
            wait_until(lambda: self.store.add('heard', 0) >= self.world_size, FAREWELL_SECONDS)
        return message


def _describe(error: BaseException) -> str:
    if isinstance(error, _Interrupted):
        return str(error)
    if isinstance(error, SwiftGuardError):
        return f'{error} (Reported by {identity.rank_name()}.)'[:MAX_MESSAGE_BYTES]
    trace = ''.join(traceback.format_exception(error))[-MAX_MESSAGE_BYTES // 2 :]
    return f'{identity.rank_name()} failed with {type(error).__name__}: {str(error)[:2000]}\nIts traceback:\n{trace}'


@contextlib.contextmanager
def _interruptible(heartbeat: Heartbeat) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        if message := heartbeat.message():
            raise _Interrupted(message)

    # Only the main thread can take signals. Elsewhere a failure is noticed at the next wait.
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(ALARM, interrupt) if in_main_thread else None
    try:
        yield
    finally:
        if in_main_thread:
            signal.signal(ALARM, previous or signal.SIG_DFL)


def has_peers() -> bool:
    """Not before the process group exists, and not in the fake one of `plan`."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != 'fake'


def gathered(own: T, group: ProcessGroup | None = None) -> list[T]:
    """A collective, for ranks that are known to be in step."""
    everyone = [own] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone


@contextlib.contextmanager
def meet(name: str) -> Iterator[Meeting]:
    """Every rank must enter the same meetings in the same order."""
    if not has_peers():
        yield Meeting(Store(dist.HashStore(), ''), 0, 1)
        return
    with watched(Meeting(attempt.store(name), dist.get_rank(), dist.get_world_size())) as meeting:
        yield meeting


@contextlib.contextmanager
def watched(meeting: Meeting) -> Iterator[Meeting]:
    """If one member fails or dies in the block, all leave it with that reason."""
    beating = connections.have_room_for(connections.HEARTBEAT)
    heartbeat = Heartbeat(meeting.store, meeting.rank, meeting.world_size, beating=beating)
    try:
        with _interruptible(heartbeat):
            yield meeting
    except (Exception, _Interrupted) as error:
        failure = SwiftGuardError(meeting._fail(error))
        failure.followed = isinstance(error, _Interrupted)
        raise failure from (None if failure.followed else error)
    finally:
        heartbeat.stop()  # only now: reporting a failure can itself hang on a silent store
    meeting.store.set(f'beat/{meeting.rank}', None)
