"""host-copies: copy the weights to the host only on the rank that writes them.

Upstream: in a save, `GPTBridge._get_weight` gathers each weight on every rank, and copies it to that rank's host
memory. Only then do all ranks but rank 0 drop it. A large weight arrives in chunks, and each chunk is copied twice.

Problem: every rank of a node copies the entire model to the host at the same time. The ranks share the node's memory
bandwidth, and rank 0 waits for the slowest of them at each collective.

Fix: ranks that write nothing leave the weight on the device, and do not store its chunks. The other ranks copy each
chunk straight to its place, in host memory that is reused. Every rank still takes part in the same collectives.
"""

from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.patching import Patch, Versions, user_code
from swift_guard.speed.joined_experts import GATHERING_METHODS
from swift_guard.upstream import BRIDGE, Model, Original, T, dist

PATCH = Patch(
    group='speed',
    fault='In a save, every rank copies the entire model to its host memory, though only rank 0 writes it.',
    retire_when='mcore-bridge 1.8 is the oldest supported release. That release has the same fix.',
    contract={
        '_set_module': 'During a save, the tensors that the method returns stay on the device, except on rank 0.'
    },
    versions=Versions('mcore-bridge', '1.0', below='1.8'),
    needs={BRIDGE: '_target_device _only_master_rank pp_group ep_pp_group'},
)

# The methods in which a plugin would see the tensors that `_set_module` returns on a rank that writes nothing.
_RECEIVING_METHODS = ('_set_module', '_convert_pre_process', '_convert', 'export_weights')


@PATCH.wraps(f'{BRIDGE}._get_weight')
def gather_without_needless_copies(
    original: Original[T], self: Any, mg_weight: object, mg_key: str | None, offset: float = 0, is_expert: bool = False
) -> T:
    """Gather one weight. `mg_weight` is None on a rank that holds no part of it."""
    from swift_guard.speed import transfers

    if self._target_device != 'cpu' or user_code.in_methods(self, GATHERING_METHODS):
        return original(self, mg_weight, mg_key, offset, is_expert)

    if is_rank_zero() or not self._only_master_rank:
        with transfers.DirectChunks(discard=False):
            return original(self, mg_weight, mg_key, offset, is_expert)

    # A rank that holds a part assembles the weight, and then broadcasts it to the other stages or expert ranks.
    receivers = self.ep_pp_group if is_expert else self.pp_group
    sends_to_writer = mg_weight is not None and 0 in dist.get_process_group_ranks(receivers)
    with transfers.DirectChunks(discard=not sends_to_writer), transfers.KeepOnDevice():
        return original(self, mg_weight, mg_key, offset, is_expert)


@PATCH.wraps(f'{BRIDGE}._set_module')
def leave_module_on_device(
    original: Original[T],
    self: Any,
    mg_module: Model | None,
    hf_state_dict: object,
    hf_prefix: str,
    to_mcore: bool,
    *args: object,
    **kwargs: object,
) -> T:
    """Export a module that Megatron does not split, such as a vision tower."""
    from swift_guard.speed import transfers

    is_dropped = not to_mcore and self._only_master_rank and not is_rank_zero()
    if not is_dropped or user_code.in_methods(self, (*_RECEIVING_METHODS, *GATHERING_METHODS)):
        return original(self, mg_module, hf_state_dict, hf_prefix, to_mcore, *args, **kwargs)
    with transfers.KeepOnDevice():
        return original(self, mg_module, hf_state_dict, hf_prefix, to_mcore, *args, **kwargs)
