"""restart-keys: let the ranks connect to each other after torchrun has restarted them.

Upstream: ms-swift's `init_process_group` calls torch's, which gets a connection to torchrun's store from
`_create_c10d_store`. The ranks exchange their addresses there, under the same keys in every attempt.

Problem: torchrun keeps its store when it restarts the ranks. A new rank can read a peer's old address before the peer
has written its new one. With gloo, the job then fails with "connectFullMesh failed ... Connection refused".

Fix: put a name that is unique to this attempt (cluster/attempt.py) in front of all keys of the process group.
"""

import sys

from swift_guard.cluster import attempt
from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Original

PATCH = Patch(
    group='crashes',
    fault="After torchrun has restarted the ranks, they read the previous ranks' addresses from torchrun's store and "
    'cannot connect.',
    report='https://github.com/pytorch/pytorch/issues/150916',
    retire_when='torch uses separate keys in its store for each attempt.',
    swaps={'torch.distributed.rendezvous': '_create_c10d_store'},
)


@PATCH.wraps('swift.utils.torch_utils:init_process_group')
def prefix_keys_with_attempt(original: Original[None], *args: object, **kwargs: object) -> None:
    """Create the process group on a store whose keys start with this attempt's name."""
    if not attempt.may_be_repeated():
        return original(*args, **kwargs)
    from torch.distributed import PrefixStore

    # An import would give the function `torch.distributed.rendezvous`, which hides the module of the same name.
    rendezvous = sys.modules['torch.distributed.rendezvous']
    create_store = rendezvous._create_c10d_store

    def create_prefixed_store(*store_args: object, **store_kwargs: object) -> PrefixStore:
        return PrefixStore(attempt.name(), create_store(*store_args, **store_kwargs))

    with swapped(rendezvous, _create_c10d_store=create_prefixed_store):
        original(*args, **kwargs)
