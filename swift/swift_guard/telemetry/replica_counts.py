"""Collect the token counts of all data-parallel replicas on the last rank, which writes the log.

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
WAIT_SECONDS = 2
# After this many logs in a row with missing counts, the last rank stops waiting for counts.
MAX_MISSES_IN_A_ROW = 3

_POLL_SECONDS = 0.001
_SLOTS = 4  # the store keeps this many steps. No replica gets more than one step ahead of the last rank


def _key(step: int, rank: int) -> str:
    return f'{step % _SLOTS}/{rank}'


class ReplicaCounts:
    """Sends each data-parallel replica's token counts to the last rank.

    Every rank creates an instance, but only the last rank's data-parallel group uses it.
    """

    def __init__(self) -> None:
        self._rank = identity.rank()
        last_rank = identity.world_size() - 1
        replicas = dist.get_process_group_ranks(mpu.get_data_parallel_group())
        self._store = attempt.store('token-counts')
        self._other_replicas = [rank for rank in replicas if rank != self._rank]
        self._is_last_rank = self._rank == last_rank
        self._sender = None
        if last_rank in self._other_replicas:
            self._sender = Background('count of tokens')
        self._link = Link.over(self._store)
        self._already_logged = [Counts() for _ in replicas]
        self._misses_in_a_row = 0

    def post(self, step: int, counts: Counts) -> None:
        """Send this replica's counts since the launch. Call this after each step."""
        if self._sender:
            message = [step, astuple(counts)]
            self._sender.submit(lambda: self._store.set(_key(step, self._rank), message))

    def since_last_log(self, step: int, local_counts: Counts) -> list[Counts]:
        """Return each replica's counts since the last log, with the last rank's counts first.

        The list is empty on all other ranks, and if some replica's counts have not arrived.
        """
        if not self._is_last_rank or self._misses_in_a_row >= MAX_MISSES_IN_A_ROW:
            return []
        posted = self._read_other_replicas(step)
        if posted is None:
            self._misses_in_a_row += 1
            if self._misses_in_a_row == MAX_MISSES_IN_A_ROW:
                warn_once(
                    "Throughput is no longer logged, because another rank's token count was missing at "
                    f'{MAX_MISSES_IN_A_ROW} logged steps in a row. Training goes on. '
                    "For the cause, look for warnings in the other ranks' logs."
                )
            return []

        self._misses_in_a_row = 0
        totals = [local_counts.copy(), *posted]
        new_counts = [total.minus(logged) for total, logged in zip(totals, self._already_logged, strict=True)]
        self._already_logged = totals
        return new_counts

    def _read_other_replicas(self, step: int) -> list[Counts] | None:
        """Wait for the other replicas' counts of this step. Return None if they do not all arrive in time."""
        if not self._other_replicas:
            return []
        keys = [_key(step, rank) for rank in self._other_replicas]
        received: list[Counts] = []

        def try_to_read(store: Store) -> bool:
            """Read the other replicas' counts of this step into `received`, and return whether all have arrived."""
            if not store.has(*keys):
                return False
            received.clear()
            for posted_step, values in store.get_many(keys):
                if posted_step == step:  # otherwise the slot still holds an earlier step
                    received.append(Counts(*values))
            return len(received) == len(keys)

        def wait_for_all(store: Store) -> bool:
            return wait_until(lambda: try_to_read(store), WAIT_SECONDS, _POLL_SECONDS)

        try:
            is_complete = self._link.call(wait_for_all)
        except LinkDown:
            return None
        return received if is_complete else None

    def close(self) -> None:
        """Send the remaining counts, and end the thread."""
        if self._sender:
            self._sender.close(WAIT_SECONDS)
