"""Send each rank's step times to the last rank, which compares them.

The ranks post their times on torch's rendezvous store, several steps at once. A background thread does all network and
file work, so training never waits. If the store or a rank does not answer, those steps are left out.
"""

import contextlib
import itertools
import math
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from swift_guard.background import Background
from swift_guard.cluster import attempt, identity
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.files import write_json
from swift_guard.log import logger
from swift_guard.run import timeline
from swift_guard.telemetry.comparison import FIELDS, MAX_STEPS, Comparison, RankInfo, SlowRanks
from swift_guard.upstream import Array, Json, np

STEPS_PER_POST = 8
WARM_UP_STEPS = 2  # the first steps of a launch are not compared, because they import and compile
WAIT_SECONDS = 3  # how long the last rank waits for the other ranks' posts
SECONDS_BETWEEN_WRITES = 30  # of the ranks file
MAX_WARNINGS = 8  # further slow ranks appear only in the timeline and the report

_POLL_SECONDS = 0.05
_KEYS_PER_READ = 64  # a reply of the store is limited in size
_POST_SLOTS = 8  # the store keeps this many posts per rank, so that it does not grow with the run
_POSTS_TO_COMPARE = math.ceil(MAX_STEPS / STEPS_PER_POST) + 1  # one more, as some steps may lack times

# A program may train several times in one process. Each training gets keys of its own.
_training_numbers = itertools.count()


class _Post(NamedTuple):
    """One rank's times for up to `STEPS_PER_POST` steps."""

    number: int  # all ranks count their posts alike, from 0
    last_step: int
    steps: list[list[float]]  # [step, field]


class SlowRankMonitor:
    """On the last rank, compares all ranks' step times, warns of slow ones and writes swift_guard_ranks.json."""

    def __init__(self, output_dir: str) -> None:
        self._path = Path(output_dir, timeline.RANKS_FILE_NAME)
        self._last_write = -math.inf
        self._recent_posts: list[Array] = []
        self._reported: set[tuple[int, str]] = set()  # a rank and a cause
        self._summary: Json = {}

    def add(self, steps: Array, rank_infos: list[RankInfo], last_step: int) -> None:
        """Add every rank's times for a few more steps, as [rank, step, field], and compare the latest steps."""
        self._recent_posts.append(steps)
        del self._recent_posts[:-_POSTS_TO_COMPARE]
        recent = np.concatenate(self._recent_posts, 1)
        timed_on_all_ranks = np.isfinite(recent).all((0, 2))
        recent = recent[:, timed_on_all_ranks][:, -MAX_STEPS:]
        if not recent.shape[1]:
            return

        comparison = Comparison(recent, rank_infos)
        for slow in comparison.slow_ranks():
            self._report_once(slow, rank_infos, last_step)

        self._summary = {
            'step': last_step,
            'steps': recent.shape[1],
            'lost_to_lengths': comparison.lost_to_lengths(),
            'host': [info.host for info in rank_infos],
            'stage': [info.stage for info in rank_infos],
            'work_seconds': comparison.work.mean(1).round(5).tolist(),
            'data_wait_seconds': comparison.data_wait.mean(1).round(5).tolist(),
            'tokens': recent[..., FIELDS.index('positions')].mean(1).round(1).tolist(),
        }
        if time.monotonic() - self._last_write > SECONDS_BETWEEN_WRITES:
            self.write()

    def _report_once(self, slow: SlowRanks, rank_infos: list[RankInfo], step: int) -> None:
        """Add these slow ranks to the timeline and warn of them, unless one has been reported for the same cause."""
        ranks_with_cause = {(rank, slow.cause) for rank in slow.ranks}
        if not self._reported.isdisjoint(ranks_with_cause):
            return
        event = slow.as_json(rank_infos)
        timeline.note('slow', step=step, **event)

        # One warning can name several ranks, so the limit grows with that number.
        reported_ranks = {rank for rank, _ in self._reported}
        if len(reported_ranks) < MAX_WARNINGS * len(slow.ranks):
            logger.warning(f'{event["message"]} {event["remedy"]}')
        self._reported |= ranks_with_cause

    def write(self) -> None:
        """Write swift_guard_ranks.json. Errors are ignored, because a full disk must not end the job."""
        self._last_write = time.monotonic()
        if self._summary:
            with contextlib.suppress(OSError):
                write_json(self._path, {'format_version': timeline.FORMAT_VERSION, **self._summary})


class StepTimeExchange:
    """Sends this rank's step times to the store, a few steps per post. The last rank also reads all ranks' posts."""

    def __init__(self, rank_info: RankInfo, output_dir: str) -> None:
        self._rank_info = rank_info
        self._rank = identity.rank()
        self._world_size = identity.world_size()
        self._link = Link(f'swift_guard/{attempt.name()}/pace/{next(_training_numbers)}/')
        self._monitor: SlowRankMonitor | None = None
        if self._rank == self._world_size - 1:
            self._monitor = SlowRankMonitor(output_dir)

        # Only the training thread uses these.
        self._unposted_steps: list[list[float]] = []
        self._step_count = 0
        self._post_count = 0
        # Only the background thread uses these.
        self._has_posted_rank_info = False
        self._all_rank_infos: list[RankInfo] = []

        self._background = Background('comparison of ranks')
        self._room_in_queue = threading.Semaphore(_POST_SLOTS)

    def add(self, step: int, values: dict[str, float], *, is_last_step: bool) -> None:
        """Add this rank's values of `FIELDS` for one step. `values` is empty if the step could not be timed."""
        self._step_count += 1
        if self._step_count > WARM_UP_STEPS:
            self._unposted_steps.append(_encode_step(values))
        if not self._unposted_steps:
            return
        if len(self._unposted_steps) == STEPS_PER_POST or is_last_step:
            self._submit(_Post(self._post_count, step, self._unposted_steps))
            self._unposted_steps = []
            self._post_count += 1

    def close(self) -> None:
        """Wait briefly until the remaining step times are sent and the last rank has written swift_guard_ranks.json."""
        if self._monitor:
            self._background.submit(self._monitor.write)
        self._background.close(WAIT_SECONDS + 1)

    def _submit(self, post: _Post) -> None:
        """Queue these step times for the background thread, or drop them if `_POST_SLOTS` posts are waiting already."""
        if self._room_in_queue.acquire(blocking=False):
            self._background.submit(partial(self._exchange, post))

    def _exchange(self, post: _Post) -> None:
        """Send a post and, on the last rank, compare it with the other ranks' posts. This runs in the thread."""
        self._room_in_queue.release()
        with contextlib.suppress(LinkDown):
            self._send(post)
            if self._monitor:
                self._collect(post, self._monitor)

    def _send(self, post: _Post) -> None:
        """Write a post to this rank's slot on the store, and count this rank as having posted."""

        def write(store: Store) -> None:
            if not self._has_posted_rank_info:
                store.set(f'place/{self._rank}', self._rank_info)
            store.set(f'{post.number % _POST_SLOTS}/{self._rank}', [post.number, post.steps])
            store.add(f'count/{post.number}', 1)

        self._link.call(write)
        self._has_posted_rank_info = True

    def _collect(self, post: _Post, monitor: SlowRankMonitor) -> None:
        """Wait until every rank has sent its times for the steps in `post`, and give all those times to `monitor`."""
        count_key = f'count/{post.number}'

        def all_ranks_have_posted() -> bool:
            return self._link.call(lambda store: store.add(count_key, 0)) == self._world_size

        if not wait_until(all_ranks_have_posted, WAIT_SECONDS, _POLL_SECONDS):
            return
        if not self._all_rank_infos:
            self._all_rank_infos = [RankInfo(*fields) for fields in self._read_from_all_ranks('place')]
        posts = self._read_from_all_ranks(str(post.number % _POST_SLOTS))
        self._link.call(lambda store: store.delete(count_key))

        # A rank that is far ahead may have reused the slot for a later post.
        if all(number == post.number for number, _ in posts):
            monitor.add(np.array([steps for _, steps in posts]), self._all_rank_infos, post.last_step)

    def _read_from_all_ranks(self, prefix: str) -> list[Any]:
        """Return the value of the key `PREFIX/RANK` for every rank."""
        keys = [f'{prefix}/{rank}' for rank in range(self._world_size)]

        def read(store: Store) -> list[Any]:
            values: list[Any] = []
            for start in range(0, len(keys), _KEYS_PER_READ):
                values.extend(store.get_many(keys[start : start + _KEYS_PER_READ]))
            return values

        return self._link.call(read)


def _encode_step(values: dict[str, float]) -> list[float]:
    """List a step's values in the order of `FIELDS`, or NaNs if there are none. Four digits keep a post small."""
    if not values:
        return [math.nan] * len(FIELDS)
    return [float(f'{values.get(name, 0):.4g}') for name in FIELDS]
