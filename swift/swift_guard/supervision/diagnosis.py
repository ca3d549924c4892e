"""Diagnose the job after an alarm: collect the status of every rank, and distribute one report.

Every watchdog takes part, in this order:

1. `submit`: each watchdog writes its rank's status to the store.
2. `write_report`: the watchdog that raised the alarm reads the statuses, finds the cause and writes the report.
3. `summary`: each watchdog waits for a short summary, which tells it whether to end its rank.
4. `report`: one watchdog per node reads the full report, which can be large.
5. `close`: each watchdog waits until the others have read what they need.

Each of these methods raises LinkDown if the store does not answer.
"""

import json
from collections.abc import Callable

from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.waiting import wait_until
from swift_guard.run import report
from swift_guard.supervision import root_cause
from swift_guard.supervision.inspector import FINISHED, RankStatus
from swift_guard.upstream import Json

_STATUSES_PER_REQUEST = 64  # the size of one reply from the store is limited


def announce_finished(link: Link, rank: int) -> None:
    """Record that this rank has finished normally, so that a later diagnosis does not wait for its status."""
    link.call(lambda store: store.set(f'finished/{rank}', True))
    link.call(lambda store: store.add('finished', 1))


class Diagnosis:
    """One watchdog's part in the diagnosis that follows one alarm.

    Args:
        link: The watchdog's connection to the store.
        key: The alarm's key. The keys of the diagnosis are below it.
        world_size: The number of ranks.
        pause: The seconds between two polls of the store.
        patience: The seconds to wait for the other watchdogs.
    """

    def __init__(self, link: Link, key: str, world_size: int, pause: float, patience: float) -> None:
        self._link = link
        self._key = key
        self._world_size = world_size
        self._poll_seconds = pause
        self._timeout = patience

    def submit(self, status: RankStatus) -> None:
        """Write this rank's status to the store, for the watchdog that writes the report."""
        # Write the status before counting it, so that a full count means that all statuses are present.
        self._link.call(lambda store: store.set(f'{self._key}/{status.rank}', vars(status)))
        self._increment('statuses')

    def write_report(self, alarm: Json) -> None:
        """Collect the statuses, find the cause, and write the report and its summary. Only one watchdog calls this."""
        finished_count = self._link.call(lambda store: store.count('finished'))
        all_accounted_for = self._wait_until(
            lambda: self._count('statuses') + finished_count >= self._world_size, self._timeout
        )

        responding_ranks = []
        silent_ranks = []
        statuses = []
        # Normally every rank has submitted a status, and a request per rank is unnecessary.
        all_submitted = all_accounted_for and not finished_count
        for rank in range(self._world_size):
            if all_submitted or self._has(f'{self._key}/{rank}'):
                responding_ranks.append(rank)
            elif self._has(f'finished/{rank}'):
                statuses.append(RankStatus(rank, 'its node', FINISHED))
            else:
                silent_ranks.append(rank)
        for start in range(0, len(responding_ranks), _STATUSES_PER_REQUEST):
            statuses += self._read_statuses(responding_ranks[start : start + _STATUSES_PER_REQUEST])

        findings = root_cause.diagnose(alarm['kind'], alarm['seconds'], statuses, silent_ranks)
        full_report = report.with_metadata(findings, alarm['rank'], conclusive=True)

        # The summary comes last: a watchdog that has seen it reads the report without waiting.
        self._link.call(lambda store: store.put_bytes(f'{self._key}/report', json.dumps(full_report).encode()))
        summary = {'kind': full_report['kind'], 'exit_code': full_report['exit_code'], 'hearers': len(responding_ranks)}
        self._link.call(lambda store: store.set(f'{self._key}/summary', summary))

    def summary(self) -> Json:
        """Wait for the failure report, and return its `kind`, its `exit_code` and `hearers`.

        `hearers` is the number of watchdogs that have submitted a status. Pass that number to `close`.
        """
        # The watchdog that writes the summary may itself wait one full timeout for the statuses.
        if not self._wait_until(lambda: self._has(f'{self._key}/summary'), 2 * self._timeout):
            raise LinkDown
        return self._link.call(lambda store: store.get(f'{self._key}/summary'))

    def report(self) -> report.Report:
        """Return the full report. Call `summary` first."""
        return json.loads(self._link.call(lambda store: store.get_bytes(f'{self._key}/report')))

    def close(self, reader_count: int) -> None:
        """Wait until `reader_count` watchdogs have read the diagnosis, as ending node 0's ranks ends the store too."""
        self._increment('heard')
        self._wait_until(lambda: self._count('heard') >= reader_count, self._timeout)

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        return wait_until(condition, seconds, self._poll_seconds)

    def _increment(self, counter: str) -> None:
        self._link.call(lambda store: store.add(f'{self._key}/{counter}', 1))

    def _count(self, counter: str) -> int:
        return self._link.call(lambda store: store.count(f'{self._key}/{counter}'))

    def _has(self, key: str) -> bool:
        return self._link.call(lambda store: store.has(key))

    def _read_statuses(self, ranks: list[int]) -> list[RankStatus]:
        keys = [f'{self._key}/{rank}' for rank in ranks]
        values = self._link.call(lambda store: store.get_many(keys))
        return [RankStatus(**fields) for fields in values]
