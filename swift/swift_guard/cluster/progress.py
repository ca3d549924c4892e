"""Show a working rank's progress on the nodes that wait for it."""

import contextlib
import threading
import time
from collections.abc import Iterator

from swift_guard.cluster import identity
from swift_guard.cluster.store import Store
from swift_guard.log import logger

SHOW_EVERY_SECONDS = 10


def open_bars() -> list[str]:
    """tqdm lists a bar before it has filled it in, and never fills in one that is disabled."""
    from tqdm import tqdm

    bars = [bar for bar in list(getattr(tqdm, '_instances', ())) if {'desc', 'n', 'total'} <= vars(bar).keys()]
    return sorted(f'{str(bar.desc).rstrip(": ")} {bar.n}' + (f'/{bar.total}' if bar.total else '') for bar in bars)


@contextlib.contextmanager
def publishing(store: Store, activity: str) -> Iterator[None]:
    """Publishes this process's progress bars, for a `Display` of its rank."""
    done, start, key = threading.Event(), time.monotonic(), f'progress/{identity.rank()}'

    def publish() -> None:
        while not done.wait(SHOW_EVERY_SECONDS / 5):
            with contextlib.suppress(RuntimeError):  # a lost store is the heartbeat's to report
                state = ', '.join([f'{time.monotonic() - start:.0f} s', *open_bars()])
                store.set(key, f'Waiting for {identity.rank_name()}, which is {activity}: {state}')

    threading.Thread(target=publish, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    store.set(key, None)


class Display:
    """Call it while waiting. It logs the first of these ranks that is still at work."""

    def __init__(self, store: Store, ranks: list[int]) -> None:
        self._store, self._ranks = store, ranks
        self._due = time.monotonic() + SHOW_EVERY_SECONDS

    def __call__(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + SHOW_EVERY_SECONDS
            if text := next(filter(None, (self._store.get(f'progress/{rank}') for rank in self._ranks)), None):
                logger.info(text)
