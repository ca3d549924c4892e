"""Show a working rank's progress on the nodes that wait for it.

While rank 0 prepares the datasets, the other nodes have nothing to log, and the job looks hung there. So the working
rank copies its progress bars to the store (`publishing`), and the waiting nodes log them (`Display`).
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from swift_guard.cluster import identity
from swift_guard.cluster.store import Store
from swift_guard.log import logger

SHOW_EVERY_SECONDS = 10
_UPDATES_PER_LOG_LINE = 5  # so that the text is recent whenever a waiting node reads it


def _progress_key(rank: int) -> str:
    return f'progress/{rank}'


def describe_progress_bars() -> list[str]:
    """Return a text such as `Map 300/1000` for each tqdm bar that is open in this process."""
    from tqdm import tqdm

    descriptions = []
    # Copy tqdm's set of bars, because other threads open and close bars.
    for bar in list(getattr(tqdm, '_instances', ())):
        # tqdm registers a bar before it sets these attributes, and never sets all of them on a disabled bar.
        if not {'desc', 'n', 'total'} <= vars(bar).keys():
            continue
        title = str(bar.desc).rstrip(': ')
        if bar.total:
            descriptions.append(f'{title} {bar.n}/{bar.total}')
        else:
            descriptions.append(f'{title} {bar.n}')
    return sorted(descriptions)


@contextlib.contextmanager
def publishing(store: Store, activity: str) -> Iterator[None]:
    """Publish this rank's progress during the block. `activity` completes "Waiting for rank 0, which is ..."."""
    finished = threading.Event()
    started_at = time.monotonic()
    key = _progress_key(identity.rank())

    def publish_until_finished() -> None:
        while not finished.wait(SHOW_EVERY_SECONDS / _UPDATES_PER_LOG_LINE):
            # torch raises RuntimeError if the store is lost. The heartbeat process reports that.
            with contextlib.suppress(RuntimeError):
                elapsed_seconds = time.monotonic() - started_at
                details = ', '.join([f'{elapsed_seconds:.0f} s', *describe_progress_bars()])
                store.set(key, f'Waiting for {identity.rank_name()}, which is {activity}: {details}')

    threading.Thread(target=publish_until_finished, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    # Clear the text, so that the waiting nodes move on to a rank that is still working. The thread may write once more
    # after this, which costs only outdated log lines.
    store.set(key, None)


class Display:
    """A callback for a barrier's waits. It logs the progress of the first of `ranks` that is still working."""

    def __init__(self, store: Store, ranks: list[int]) -> None:
        self._store = store
        self._ranks = ranks
        self._next_log_time = time.monotonic() + SHOW_EVERY_SECONDS

    def __call__(self) -> None:
        """Log one line, unless the previous line is recent."""
        if time.monotonic() < self._next_log_time:
            return
        self._next_log_time = time.monotonic() + SHOW_EVERY_SECONDS
        for rank in self._ranks:
            text = self._store.get(_progress_key(rank))
            if text:
                logger.info(text)
                return
