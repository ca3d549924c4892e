"""Leaders prepare, followers open the result, and all check that they agree."""

from collections.abc import Callable
from contextvars import ContextVar

from swift_guard.cluster import progress
from swift_guard.cluster.barrier import Meeting
from swift_guard.datasets import disk_errors
from swift_guard.datasets.sharing import comparison, election, handover
from swift_guard.datasets.sources import Sources
from swift_guard.device import local_rank
from swift_guard.upstream import Dataset

# True while a follower builds its own view of a stream, for which it needs no lock and writes nothing.
following: ContextVar[bool] = ContextVar('following', default=False)

Prepare = Callable[[], tuple[list[Dataset], bool]]


def prepare_once(meeting: Meeting, sources: Sources, streaming: bool, prepare: Prepare) -> tuple[list[Dataset], bool]:
    """`prepare` returns [train, validation] and a note, which every rank then gets."""
    with disk_errors.explained(sources.caches):
        leaders = election.elect(meeting, sources)
    leader = leaders[meeting.rank]
    key = f'datasets/{leader}'
    display = progress.Display(meeting.store, [leader, *sorted(set(leaders))]) if local_rank() == 0 else None

    if leader == meeting.rank:
        with progress.publishing(meeting.store, 'preparing the datasets'):
            datasets, note = prepare()
            meeting.store.put_bytes(key, b'' if streaming else handover.pack(datasets, note))
    else:
        meeting.wait_for(key, display)
        datasets, note = _follow_stream(prepare) if streaming else handover.unpack(meeting.store.get_bytes(key), leader)
    meeting.barrier(display)
    if leader == meeting.rank:
        meeting.store.drop_bytes(key)

    if streaming:
        comparison.require_same_stream(meeting, sources)
    else:
        comparison.require_same_rows(meeting, datasets, leader)
    return datasets, note


def _follow_stream(prepare: Prepare) -> tuple[list[Dataset], bool]:
    token = following.set(True)
    try:
        return prepare()
    finally:
        following.reset(token)
