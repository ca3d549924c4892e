"""Add up the token counts of the data-parallel replicas on the last rank, which writes the log.

This uses the rendezvous store and no collective. A rank that stops counting therefore cannot hang the others.
"""

from dataclasses import astuple

from swift_guard.background import Background
from swift_guard.cluster import attempt, identity
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import warn_once
from swift_guard.telemetry.meter import Counts
from swift_guard.upstream import dist, mpu

# Every replica posts its counts as it leaves the step's last collective, so they normally arrive within milliseconds.
PATIENCE_SECONDS = 2
MAX_MISSES_IN_A_ROW = 3
_SLOTS = 4  # the store keeps this many steps. No replica gets more than one step ahead of the last rank


class Totals:
    """Every rank creates one. Only the last rank and its data-parallel peers use it."""

    def __init__(self) -> None:
        self._rank = identity.rank()
        last_rank = identity.world_size() - 1
        replicas = dist.get_process_group_ranks(mpu.get_data_parallel_group())
        self._store = attempt.store('token-counts')
        self._peers = [rank for rank in replicas if rank != self._rank]
        self._reads = self._rank == last_rank
        self._poster = None
        if last_rank in self._peers:
            self._poster = Background('count of tokens')
        self._link = Link.over(self._store)
        self._already_logged = [Counts() for _ in replicas]
        self._misses = 0

    def post(self, step: int, counts: Counts) -> None:
        """Give this replica's counts since the launch, after each step."""
        if self._poster:
            message = [step, astuple(counts)]
            self._poster.submit(lambda: self._store.set(f'{step % _SLOTS}/{self._rank}', message))

    def since_last_log(self, step: int, own: Counts) -> list[Counts]:
        """Return each replica's counts, the last rank's first. The list is empty on other ranks, and after a miss."""
        if not self._reads or self._misses >= MAX_MISSES_IN_A_ROW:
            return []
        posted = self._of_the_peers(step)
        if posted is None:
            self._misses += 1
            if self._misses == MAX_MISSES_IN_A_ROW:
                warn_once(
                    'Tokens are no longer logged, because another rank does not report its count. Training goes on.'
                )
            return []
        self._misses = 0
        totals = [own.copy(), *posted]
        new = [total.minus(logged) for total, logged in zip(totals, self._already_logged, strict=True)]
        self._already_logged = totals
        return new

    def _of_the_peers(self, step: int) -> list[Counts] | None:
        if not self._peers:
            return []
        keys = [f'{step % _SLOTS}/{rank}' for rank in self._peers]
        found: list[Counts] = []

        def read(store: Store) -> bool:
            if not store.has(*keys):
                return False
            messages = store.get_many(keys)
            found[:] = [Counts(*values) for its_step, values in messages if its_step == step]
            return len(found) == len(keys)

        try:
            complete = self._link.call(lambda store: wait_until(lambda: read(store), PATIENCE_SECONDS, 0.001))
        except LinkDown:
            return None
        return found if complete else None

    def close(self) -> None:
        if self._poster:
            self._poster.close(PATIENCE_SECONDS)
