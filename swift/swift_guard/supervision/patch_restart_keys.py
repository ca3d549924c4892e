import sys

from swift_guard.cluster import attempt
from swift_guard.patching import Patch, swapped
from swift_guard.upstream import Original

PATCH = Patch(
    group='crashes',
    fault="After a restart by torchrun, ranks read their predecessors' addresses from its store and cannot connect.",
    report='https://github.com/pytorch/pytorch/issues/150916',
    retire_when='torch keeps the attempts apart in its store.',
    swaps={'torch.distributed.rendezvous': '_create_c10d_store'},
)


@PATCH.wraps('swift.utils.torch_utils:init_process_group')
def keys_of_this_attempt(original: Original[None], *args: object, **kwargs: object) -> None:
    if not attempt.may_be_repeated():
        return original(*args, **kwargs)
    from torch.distributed import PrefixStore

    rendezvous = sys.modules['torch.distributed.rendezvous']  # a function of that name hides the module
    create = rendezvous._create_c10d_store
    with swapped(rendezvous, _create_c10d_store=lambda *a, **k: PrefixStore(attempt.name(), create(*a, **k))):
        original(*args, **kwargs)
