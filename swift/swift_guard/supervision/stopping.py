"""Agree on the step after which every rank saves a checkpoint and stops.

SIGTERM reaches the ranks at different times, or reaches only some of them. But a save is a collective, so all ranks
must save after the same step. The watchdogs agree on that step, so that a training step needs no extra collective:

1. Each watchdog asks its rank to pause at the end of the current step, and proposes that step.
2. The highest proposal wins.
3. A paused rank continues when it learns the result. It saves and stops once it has finished the agreed step.

A paused rank can block the other ranks, but it cannot block the agreement, because no proposal waits for a rank.
"""

import time

from swift_guard.cluster.store import Store
from swift_guard.supervision.shared_state import SharedState

# The shared memory has no lock. This wait lets a write by either process become visible to the other.
_WRITE_VISIBLE_AFTER_SECONDS = 0.05
_POLL_SECONDS = 0.01


def should_stop_after(shared: SharedState, step: int) -> bool:
    """Return whether the rank must save and stop now. The rank calls this after each step."""
    # The rank writes its step and then reads the request. The watchdog writes the request and then reads the step.
    # So at least one side sees the other's write: either the rank pauses here, or the watchdog proposes a later step.
    shared.finished_step = step
    if not shared.pause_requested:
        return False

    shared.paused_at_step = step
    while not shared.stop_step:
        time.sleep(_POLL_SECONDS)
    return step >= shared.stop_step


def request_pause(shared: SharedState) -> int:
    """In the watchdog, ask the rank to pause, and return the earliest step after which it is certain to pause."""
    shared.pause_requested = True
    time.sleep(_WRITE_VISIBLE_AFTER_SECONDS)
    if shared.paused_at_step:
        return shared.paused_at_step
    return shared.finished_step + 1


def propose_step(store: Store, rank: int, world_size: int, step: int) -> None:
    """Propose to save and stop after `step`. The last watchdog to propose also publishes the highest proposal."""
    # Write the proposal before counting it, so that a full count means that all proposals are present.
    store.set(f'stop/{rank}', step)
    if store.add('stop/count', 1) == world_size:
        proposals = store.get_many([f'stop/{other_rank}' for other_rank in range(world_size)])
        store.set('stop/at', max(proposals))


def agreed_step(store: Store) -> int:
    """Return the step after which all ranks save and stop, or 0 until every watchdog has called `propose_step`."""
    return store.get('stop/at') or 0
