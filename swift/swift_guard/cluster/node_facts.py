"""Each rank says what it runs. Answering never waits, so a rank with every fix off can do it too."""

import contextlib
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.cluster import attempt, identity
from swift_guard.cluster.barrier import FAREWELL_SECONDS, has_peers
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import logger
from swift_guard.upstream import Json

_store: Store | None = None


def answer(facts: Json) -> None:
    global _store
    _store = attempt.store('roll-call') if has_peers() else None
    if _store:
        _store.set(str(identity.rank()), {'node': identity.node_name(), **facts})
        _store.add('answers', 1)


@contextlib.contextmanager
def answers() -> Iterator[list[Json]]:
    """Every rank's answer. One rank of each node reads them."""
    if _store is None:
        yield []
        return
    keys = [str(rank) for rank in range(identity.world_size())]
    store = _store

    def complete() -> bool:
        return store.add('answers', 0) >= len(keys)

    if not wait_until(complete, 2 * settings.HEARTBEAT_TIMEOUT.get()):
        missing = ', '.join(key for key in keys if not store.has(key))
        logger.warning(f'Still waiting for ranks {missing}. Unless they are loading, their node lacks swift-guard.')
        wait_until(complete, float('inf'))
    everyone = _store.get_many(keys)
    _store.add('readers', 1)
    try:
        yield everyone
    except Exception:
        # torchrun takes the store down with the first exit, so let the other nodes read too.
        nodes = len({each['node'] for each in everyone})
        with contextlib.suppress(RuntimeError):
            wait_until(lambda: store.add('readers', 0) >= nodes, FAREWELL_SECONDS)
        raise
