"""Give each attempt of a job its own keys in the rendezvous store.

With `--max-restarts`, torchrun starts the ranks again after a failure. Each such start is an attempt. torchrun's store
outlives the ranks, so it still holds every key of the failed attempt. The ranks therefore agree on a unique name for
the current attempt, and put that name in their keys.
"""

import math
import os
import uuid
from collections import Counter
from functools import cache

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import identity, link
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.upstream import dist

_POLL_SECONDS = 0.1

_calls_by_purpose: Counter[str] = Counter()


def may_be_repeated() -> bool:
    """Return whether torchrun may restart several ranks and keep its store."""
    restarts_allowed = os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0') != '0'
    torchrun_hosts_the_store = os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True'
    return restarts_allowed and torchrun_hosts_the_store and identity.world_size() > 1


def name() -> str:
    """Return a name that is the same on all ranks, and that changes whenever torchrun restarts them.

    The first call may wait for the other ranks. The name is `only` unless `may_be_repeated()` is true.
    """
    if not may_be_repeated():
        return 'only'
    return _agree_on_name()


def store(purpose: str) -> Store:
    """Return a view of the process group's store under a new key prefix, for the feature that `purpose` names.

    The prefix contains the number of calls so far with this `purpose`. Every rank must therefore make the same calls.
    """
    raw = dist.distributed_c10d._get_default_store()
    # Unwrap torch's prefixes: `Store.reconnected` needs the TCPStore, and must find the same keys there.
    while isinstance(raw, dist.PrefixStore):
        raw = raw.underlying_store
    _calls_by_purpose[purpose] += 1
    return Store(raw, f'swift_guard/{name()}/{purpose}/{_calls_by_purpose[purpose]}/')


@cache
def _agree_on_name() -> str:
    """Agree with the other ranks on a random name, and return it.

    torchrun's restart count cannot be the name, because it can differ between nodes. Nor can rank 0 simply write the
    name to a fixed key, because a fast rank would read the previous attempt's name there. So the ranks shake hands:

    1. Every rank writes a new random token. Rank 0's token is the name.
    2. Rank 0 writes the name under each other rank's token. No earlier attempt can have written that key.
    3. Each other rank confirms that it has read the name.
    """
    keys = Store(link.connect(), 'swift_guard/attempt/')
    token = uuid.uuid4().hex
    unconfirmed_ranks = list(range(1, identity.world_size()))

    def answer_unconfirmed_ranks() -> bool:
        """On rank 0, send the attempt's name to each rank that has not confirmed it. Return whether all have."""
        # A late rank's key still holds its token from the previous attempt. Answering that token does no harm, and
        # rank 0 answers again until the rank confirms.
        unconfirmed_ranks[:] = [rank for rank in unconfirmed_ranks if not keys.has(f'{token}/{rank}')]
        for rank in unconfirmed_ranks:
            other_token = keys.get(f'token/{rank}')
            if other_token:
                keys.set(f'answer/{other_token}', token)
        return not unconfirmed_ranks

    keys.set(f'token/{identity.rank()}', token)
    timeout = settings.HANG_TIMEOUT.get() or math.inf
    if identity.is_rank_zero():
        agreed = wait_until(answer_unconfirmed_ranks, timeout, _POLL_SECONDS)
    else:
        agreed = wait_until(lambda: keys.has(f'answer/{token}'), timeout, _POLL_SECONDS)
    if not agreed:
        raise SwiftGuardError(
            f"Some ranks did not start within {timeout:g} s ({settings.HANG_TIMEOUT.name}). See the other nodes' logs."
        )

    attempt_name = keys.get(f'answer/{token}') or token  # rank 0 has no answer, and uses its own token
    if not identity.is_rank_zero():
        keys.set(f'{attempt_name}/{identity.rank()}', True)
    return attempt_name
