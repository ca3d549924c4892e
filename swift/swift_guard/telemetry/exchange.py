"""Ranks post their steps' times on the rendezvous store, and the last one compares them. A thread does all of it."""

import contextlib
import itertools
import math
import queue
import threading
import time
from pathlib import Path
from typing import Any

from swift_guard.cluster import attempt, identity
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.files import write_json
from swift_guard.log import logger
from swift_guard.run import timeline
from swift_guard.telemetry.comparison import FIELDS, MAX_STEPS, Comparison, Place
from swift_guard.upstream import Array, Json, np

STEPS_A_POST, WARM_UP_STEPS = 8, 2
PATIENCE_SECONDS, SECONDS_BETWEEN_WRITES, MAX_WARNINGS = 3, 30, 8
_READ_AT_ONCE, _KEPT_POSTS = 64, 8  # a reply of the store's is limited in size
_runs = itertools.count()


class Findings:
    """The last rank's."""

    def __init__(self, output_dir: str) -> None:
        self._path, self._written = Path(output_dir, timeline.RANKS_FILE_NAME), -math.inf
        self._recent: list[Array] = []
        self._told: set[tuple[int, str]] = set()
        self._summary: Json = {}

    def add(self, steps: Array, places: list[Place], step: int) -> None:
        self._recent = [*self._recent, steps][-MAX_STEPS // STEPS_A_POST - 1 :]
        recent = np.concatenate(self._recent, 1)
        recent = recent[:, np.isfinite(recent).all((0, 2))][:, -MAX_STEPS:]
        if not recent.shape[1]:
            return
        found = Comparison(recent, places)
        for slow in found.slow():
            if self._told.isdisjoint(new := {(rank, slow.cause) for rank in slow.ranks}):
                facts = slow.as_json(places)
                timeline.note('slow', step=step, **facts)
                if len({rank for rank, _ in self._told}) < MAX_WARNINGS * len(slow.ranks):
                    logger.warning(f'{facts["message"]} {facts["remedy"]}')
                self._told |= new
        columns = {
            'host': [place.host for place in places],
            'stage': [place.stage for place in places],
            'work_seconds': found.own.mean(1).round(5).tolist(),
            'data_wait_seconds': found.data.mean(1).round(5).tolist(),
            'tokens': recent[..., FIELDS.index('positions')].mean(1).round(1).tolist(),
        }
        self._summary = {'step': step, 'steps': recent.shape[1], 'lost_to_lengths': found.lost_to_lengths(), **columns}
        if time.monotonic() - self._written > SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        self._written = time.monotonic()
        with contextlib.suppress(OSError):
            if self._summary:
                write_json(self._path, {'format_version': timeline.FORMAT_VERSION, **self._summary})


class Exchange:
    """If the store or a rank does not answer, those steps are left out. Training never waits for it."""

    def __init__(self, place: Place, output_dir: str) -> None:
        self._place, self._rank, self._ranks = place, identity.rank(), identity.world_size()
        self._link = Link(f'swift_guard/{attempt.name()}/pace/{next(_runs)}/')
        self._findings = Findings(output_dir) if self._rank == self._ranks - 1 else None
        self._steps: list[list[float]] = []
        self._posts: queue.Queue[tuple[int, int, list[list[float]]] | None] = queue.Queue()
        self._seen = self._posted = 0
        self._places: list[Place] = []
        self._thread = threading.Thread(target=self._serve, name='swift-guard-pace', daemon=True)
        self._thread.start()

    def add(self, step: int, values: dict[str, float], *, last: bool) -> None:
        self._seen += 1
        if self._seen > WARM_UP_STEPS:
            self._steps.append([float(f'{values.get(name, 0):.4g}') if values else math.nan for name in FIELDS])
        if len(self._steps) == STEPS_A_POST or (last and self._steps):
            if self._posts.qsize() < _KEPT_POSTS:
                self._posts.put((self._posted, step, self._steps))
            self._steps, self._posted = [], self._posted + 1

    def _serve(self) -> None:
        while post := self._posts.get():
            with contextlib.suppress(LinkDown):
                self._handle(*post)
        if self._findings:
            self._findings.write()

    def _handle(self, number: int, step: int, steps: list[list[float]]) -> None:
        slot = number % _KEPT_POSTS  # so the store does not grow with the run

        def post(store: Store) -> None:
            if not self._places:
                store.set(f'place/{self._rank}', self._place)
            store.set(f'{slot}/{self._rank}', [number, steps])
            store.add(f'count/{number}', 1)

        self._link.call(post)
        if not self._findings:
            self._places = [self._place]
        elif wait_until(lambda: self._count(number) == self._ranks, PATIENCE_SECONDS, 0.05):
            self._places = self._places or [Place(*each) for each in self._of_every_rank('place')]
            posts = self._of_every_rank(str(slot))
            self._link.call(lambda store: store.delete(f'count/{number}'))
            if all(theirs == number for theirs, _ in posts):
                self._findings.add(np.array([steps for _, steps in posts]), self._places, step)

    def _count(self, number: int) -> int:
        return self._link.call(lambda store: store.add(f'count/{number}', 0))

    def _of_every_rank(self, name: str) -> list[Any]:
        keys = [f'{name}/{rank}' for rank in range(self._ranks)]
        parts = [keys[start : start + _READ_AT_ONCE] for start in range(0, len(keys), _READ_AT_ONCE)]
        return self._link.call(lambda store: [value for part in parts for value in store.get_many(part)])

    def close(self) -> None:
        self._posts.put(None)
        self._thread.join(PATIENCE_SECONDS + 1)
