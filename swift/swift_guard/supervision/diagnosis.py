"""After an alarm: every watchdog gives its status, the one that raised it judges them, and all hear the report."""

import json
from collections.abc import Callable

from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.waiting import wait_until
from swift_guard.run import report
from swift_guard.supervision import verdict
from swift_guard.supervision.inspector import FINISHED, RankStatus
from swift_guard.upstream import Json

_READ_AT_ONCE = 64  # statuses: a reply of the store's is limited in size


class Diagnosis:
    def __init__(self, link: Link, key: str, world_size: int, pause: float, patience: float) -> None:
        self._link, self._key, self._world_size = link, key, world_size
        self._pause, self._patience = pause, patience

    def _until(self, done: Callable[[], bool], seconds: float) -> bool:
        return wait_until(done, seconds, self._pause)

    def _count(self, name: str, amount: int = 0) -> int:
        return self._link.call(lambda store: store.add(f'{self._key}/{name}', amount))

    def submit(self, status: RankStatus) -> None:
        self._link.call(lambda store: store.set(f'{self._key}/{status.rank}', vars(status)))
        self._count('statuses', 1)

    def judge(self, alarm: Json) -> None:
        finished = self._link.call(lambda store: store.add('finished', 0))
        everyone = self._until(lambda: self._count('statuses') + finished >= self._world_size, self._patience)
        ranks, statuses, silent = list(range(self._world_size)), [], []
        if finished or not everyone:
            for rank in list(ranks):
                if not self._has(f'{self._key}/{rank}'):
                    ranks.remove(rank)
                    if self._has(f'finished/{rank}'):
                        statuses.append(RankStatus(rank, 'its node', FINISHED))
                    else:
                        silent.append(rank)
        for start in range(0, len(ranks), _READ_AT_ONCE):
            statuses += self._statuses(ranks[start : start + _READ_AT_ONCE])
        judged = verdict.judge(alarm['kind'], alarm['seconds'], statuses, silent)
        whole = report.stamped(judged, alarm['rank'], conclusive=True)
        self._link.call(lambda store: store.put_bytes(f'{self._key}/report', json.dumps(whole).encode()))
        summary = {'kind': whole['kind'], 'exit_code': whole['exit_code'], 'hearers': len(ranks)}
        self._link.call(lambda store: store.set(f'{self._key}/summary', summary))

    def _has(self, key: str) -> bool:
        return self._link.call(lambda store: store.has(key))

    def _statuses(self, ranks: list[int]) -> list[RankStatus]:
        keys = [f'{self._key}/{rank}' for rank in ranks]
        return [RankStatus(**fields) for fields in self._link.call(lambda store: store.get_many(keys))]

    def summary(self) -> Json:
        if not self._until(lambda: self._has(f'{self._key}/summary'), 2 * self._patience):
            raise LinkDown
        return self._link.call(lambda store: store.get(f'{self._key}/summary'))

    def report(self) -> report.Report:
        return json.loads(self._link.call(lambda store: store.get_bytes(f'{self._key}/report')))

    def close(self, hearers: int) -> None:
        """Stay until all have heard: the store goes down with node 0's ranks."""
        self._count('heard', 1)
        self._until(lambda: self._count('heard') >= hearers, self._patience)
