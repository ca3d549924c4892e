"""The protocol by which leaders prepare the datasets and followers open the result.

        leader                              follower
    1.  elect the leaders                   elect the leaders
    2.  prepare the datasets                wait, and log the leader's progress
    3.  put the file names in the store     open those files read-only
    4.  ---------------------- barrier ----------------------
    5.  check that all nodes hold the same data

Every wait is on torch's rendezvous store, and has no time limit. If a rank fails or dies, `cluster/barrier.py` ends the
wait on all other ranks.
"""

from collections.abc import Callable
from contextvars import ContextVar

from swift_guard.cluster import progress
from swift_guard.cluster.barrier import Barrier
from swift_guard.datasets import disk_errors
from swift_guard.datasets.sharing import comparison, election, handover
from swift_guard.datasets.sharing.handover import PreparedDatasets
from swift_guard.datasets.sources import DataSources
from swift_guard.device import local_rank

# A stream (`--streaming true`) has no files to hand over, so a follower opens it by running upstream's code after its
# leader. This variable is true during that time, when the follower must take no lock and write nothing.
follower_is_opening_stream: ContextVar[bool] = ContextVar('follower_is_opening_stream', default=False)


def prepare_once(
    barrier: Barrier, sources: DataSources, *, streaming: bool, prepare: Callable[[], PreparedDatasets]
) -> PreparedDatasets:
    """Call `prepare` on the leaders, and return its result on every rank.

    Every rank must call this function. `prepare` must not start a collective.
    """
    # Step 1. The election is the first write to the cache, so a full or read-only disk shows up here.
    with disk_errors.explain_write_errors(sources.caches):
        leader_of_rank = election.elect_leaders(barrier, sources)
    leader = leader_of_rank[barrier.rank]
    is_leader = leader == barrier.rank
    result_key = f'datasets/{leader}'

    # One rank per node logs progress: first that of its own leader, then that of any leader that is still working.
    show_progress = None
    if local_rank() == 0:
        all_leaders = sorted(set(leader_of_rank))
        show_progress = progress.Display(barrier.store, [leader, *all_leaders])

    # Steps 2 and 3.
    if is_leader:
        with progress.publishing(barrier.store, 'preparing the datasets'):
            prepared = prepare()
            # For a stream, an empty value only tells the followers that they may start.
            payload = b'' if streaming else handover.serialise(prepared)
            barrier.store.put_bytes(result_key, payload)
    else:
        barrier.wait_for(result_key, show_progress)
        if streaming:
            prepared = _open_stream_as_follower(prepare)
        else:
            prepared = handover.deserialise(barrier.store.get_bytes(result_key), leader)

    # Step 4. After the barrier every follower has read the payload, so the store can free it.
    barrier.wait_for_all(show_progress)
    if is_leader:
        barrier.store.drop_bytes(result_key)

    # Step 5.
    if streaming:
        comparison.require_same_stream(barrier, sources)
    else:
        comparison.require_same_rows(barrier, prepared.datasets, leader)
    return prepared


def _open_stream_as_follower(prepare: Callable[[], PreparedDatasets]) -> PreparedDatasets:
    """Open a streamed dataset on a follower: call `prepare`, which then takes no lock and writes no cache."""
    token = follower_is_opening_stream.set(True)
    try:
        return prepare()
    finally:
        follower_is_opening_stream.reset(token)
