"""Agree on the step after which every rank saves and stops. The watchdogs do it, so a step has no collective for it.

Each watchdog holds its rank at the end of the step that it is in, and proposes that step. The latest one wins. A held
rank cannot block the agreement, as no proposal waits for a rank.
"""

import time

from swift_guard.cluster.store import Store
from swift_guard.supervision.shared_state import SharedState

_VISIBLE_AFTER_SECONDS = 0.05


def due(shared: SharedState, step: int) -> bool:
    """In the rank, after each step."""
    shared.passed = step  # before `hold` is read: either this rank sees the hold, or its watchdog sees this step
    if not shared.hold:
        return False
    shared.waiting_at = step
    while not shared.stop_at:
        time.sleep(0.01)
    return step >= shared.stop_at


def hold(shared: SharedState) -> int:
    """The first step that the rank is sure not to go past."""
    shared.hold = True
    time.sleep(_VISIBLE_AFTER_SECONDS)
    return shared.waiting_at or shared.passed + 1


def propose(store: Store, rank: int, world_size: int, step: int) -> None:
    store.set(f'stop/{rank}', step)
    if store.add('stop/count', 1) == world_size:
        store.set('stop/at', max(store.get_many([f'stop/{each}' for each in range(world_size)])))


def decision(store: Store) -> int:
    return store.get('stop/at') or 0
