"""A name for this start of the ranks. torchrun's store outlives a restart, with every key of the failed attempt."""

import os
import time
import uuid
from functools import cache

from swift_guard import settings
from swift_guard.cluster import identity, link
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import Deadline
from swift_guard.errors import SwiftGuardError


def may_be_repeated() -> bool:
    restarts = os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0') != '0'
    return restarts and os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True' and identity.world_size() > 1


@cache
def _agree() -> str:
    """Not torchrun's restart count, which can differ between nodes. Rank 0 answers each rank's fresh token."""
    store, token = Store(link.connect(), 'swift_guard/attempt/'), uuid.uuid4().hex
    timeout = settings.HANG_TIMEOUT.get() or float('inf')
    deadline = Deadline(timeout)

    def pause() -> None:
        if deadline.passed():
            raise SwiftGuardError(f"Not every rank has started within {timeout:g} s. See the other nodes' logs.")
        time.sleep(0.1)

    if not identity.is_rank_zero():
        store.set(f'token/{identity.rank()}', token)
        while not (agreed := store.get(f'answer/{token}')):
            pause()
        store.set(f'{agreed}/{identity.rank()}', True)
        return agreed
    missing = list(range(1, identity.world_size()))
    while missing := [rank for rank in missing if not store.has(f'{token}/{rank}')]:
        for theirs in filter(None, (store.get(f'token/{rank}') for rank in missing)):
            store.set(f'answer/{theirs}', token)
        pause()
    return token


def name() -> str:
    return _agree() if may_be_repeated() else 'only'
