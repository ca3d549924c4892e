"""Exchange each node's library versions, patches and settings, so that the `same-stack` patch can compare them.

Publishing and reading are separate steps. Publishing does not wait for the other ranks' facts, so every rank does it,
even with all patches disabled. Such a rank is exactly what the comparison must find.
"""

import contextlib
import math
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.cluster import attempt, identity
from swift_guard.cluster.barrier import EXIT_DELAY_SECONDS, has_peers
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import logger
from swift_guard.upstream import Json

_store: Store | None = None  # where this rank has published its facts


def publish(facts: Json) -> None:
    """Write this rank's `facts` (its versions, patches and settings) and its node's name to the rendezvous store."""
    global _store
    if not has_peers():
        _store = None
        return
    _store = attempt.store('roll-call')
    # Write the facts before counting them, so that a full count means that all facts are present.
    _store.set(str(identity.rank()), {'node': identity.node_name(), **facts})
    _store.add('answers', 1)


@contextlib.contextmanager
def reading_all() -> Iterator[list[Json]]:
    """Yield every rank's versions, patches and settings, in rank order. Call this on one rank per node.

    This waits until all ranks have called `publish`. If the block raises, the error is delayed until the other nodes
    have read these facts too.
    """
    if _store is None:
        yield []
        return

    store = _store
    rank_keys = [str(rank) for rank in range(identity.world_size())]
    _wait_for_all_ranks(store, rank_keys)
    all_facts = store.get_many(rank_keys)
    store.add('readers', 1)
    try:
        yield all_facts
    except Exception:
        # torchrun shuts the store down when the first rank on node 0 exits. A slower node would then report a lost
        # connection instead of the difference.
        node_count = len({facts['node'] for facts in all_facts})
        with contextlib.suppress(RuntimeError):
            wait_until(lambda: store.count('readers') >= node_count, EXIT_DELAY_SECONDS)
        raise


def _wait_for_all_ranks(store: Store, rank_keys: list[str]) -> None:
    """Wait, with no time limit, until every rank has called `publish`. Warn once if that takes long."""

    def all_have_published() -> bool:
        return store.count('answers') >= len(rank_keys)

    if wait_until(all_have_published, 2 * settings.HEARTBEAT_TIMEOUT.get()):
        return
    missing_ranks = ', '.join(key for key in rank_keys if not store.has(key))
    logger.warning(
        f'Still waiting for ranks {missing_ranks}. They may still be starting. '
        'If this lasts, check that swift-guard is installed on their node.'
    )
    wait_until(all_have_published, math.inf)
