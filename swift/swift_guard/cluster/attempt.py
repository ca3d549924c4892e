"""A name for this start of the ranks. torchrun's store outlives a restart, with every key of the failed attempt."""

import os
import uuid
from collections import Counter
from functools import cache

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import identity, link
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.upstream import dist

_uses: Counter[str] = Counter()


def may_be_repeated() -> bool:
    restarts = os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0') != '0'
    return restarts and os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True' and identity.world_size() > 1


@cache
def _agree() -> str:
    """Not torchrun's restart count, which can differ between nodes. Rank 0 answers each rank's fresh token."""
    keys, token = Store(link.connect(), 'swift_guard/attempt/'), uuid.uuid4().hex
    missing = list(range(1, identity.world_size()))

    def answer_the_missing() -> bool:
        missing[:] = [rank for rank in missing if not keys.has(f'{token}/{rank}')]
        for theirs in filter(None, (keys.get(f'token/{rank}') for rank in missing)):
            keys.set(f'answer/{theirs}', token)
        return not missing

    keys.set(f'token/{identity.rank()}', token)
    done = answer_the_missing if identity.is_rank_zero() else lambda: keys.has(f'answer/{token}')
    if not wait_until(done, timeout := settings.HANG_TIMEOUT.get() or float('inf'), 0.1):
        raise SwiftGuardError(f"Not every rank has started within {timeout:g} s. See the other nodes' logs.")
    agreed = keys.get(f'answer/{token}') or token
    if not identity.is_rank_zero():
        keys.set(f'{agreed}/{identity.rank()}', True)
    return agreed


def name() -> str:
    return _agree() if may_be_repeated() else 'only'


def store(purpose: str) -> Store:
    """Keys of its own for each call. Every rank must make the same calls for a purpose."""
    raw = dist.distributed_c10d._get_default_store()
    while isinstance(raw, dist.PrefixStore):
        raw = raw.underlying_store
    _uses[purpose] += 1
    return Store(raw, f'swift_guard/{name()}/{purpose}/{_uses[purpose]}/')
