"""boundary-syncs: let layers read the boundaries of packed sequences without a device sync.

Upstream: the boundaries (`cu_seqlens`) are a tensor on the device, and several layers read its values in Python.

- The gated delta layer of Qwen3.5 and Qwen3-Next checks them with two reads. It then passes a new view of them to fla,
  so fla's cache of chunk indices misses in every layer. Under context parallelism it reads four values per sequence.
- MindSpeed's attention turns them into two lists.
- Multi-token prediction (MTP) slices out every sequence, for each tensor that it shifts.

Problem: at each read the host waits until the device has finished all earlier work, and the device then waits for the
host to launch more. This happens in every such layer, and again when the layer is recomputed.

Fix: answer these reads from the copy that varlen-check keeps on the host. The kernels get the same values on the same
device, so the results stay the same, bit for bit.
"""

from swift_guard.common import run_state
from swift_guard.patching import Patch
from swift_guard.upstream import Model, Original, T, Tensor, torch

_GATED_DELTA_NET = 'mcore_bridge.model.modules.gated_delta_net:GatedDeltaNet'

PATCH = Patch(
    group='speed',
    fault="The gated delta layer, MindSpeed's attention and multi-token prediction read the boundaries of packed "
    'sequences from the device. Each read is a device sync, in every such layer of every micro-batch.',
    retire_when='`PackedSeqParams` carries a copy of the boundaries on the host, and these layers read that copy.',
    contract={
        'GatedDeltaNet.forward': 'Under context parallelism or on an NPU, the layer gets a copy of '
        '`packed_seq_params`. Its boundaries are a subclass of `Tensor`, whose single elements are on the host.'
    },
    helped_by={'varlen-check': 'it keeps the boundaries of packed sequences on the host'},
)


# Every target is optional, because each exists only in some releases, and MindSpeed only on Ascend.
@PATCH.wraps(
    'megatron.core.transformer.multi_token_prediction:_roll_tensor_packed_seq?',
    'mcore_bridge.utils.megatron_utils:_roll_tensor_packed_seq?',  # for megatron-core 0.15
    'mcore_bridge.model.gpts.qwen3_next:Qwen3NextGatedDeltaNet.forward?',  # with USE_MCORE_GDN=0
    'mindspeed.te.pytorch.attention.dot_product_attention.dot_product_attention:DotProductAttention.forward?',
    'mindspeed.core.context_parallel.dot_product_attention:CPDotProductAttentionImpl.forward?',
)
def read_from_the_host(original: Original[T], *args: object, **kwargs: object) -> T:
    """Call the function with boundaries that answer reads from the host, wherever they are among its arguments."""
    from swift_guard.speed.host_boundaries import argument_backed_by_host

    backed_args = [argument_backed_by_host(value) for value in args]
    backed_kwargs = {name: argument_backed_by_host(value) for name, value in kwargs.items()}
    return original(*backed_args, **backed_kwargs)


@PATCH.wraps(f'{_GATED_DELTA_NET}.forward?')
def split_sequences_on_the_host(original: Original[T], self: Model, *args: object, **kwargs: object) -> T:
    """Give the layer host-backed boundaries where it splits the sequences, or where Ascend's kernels read them."""
    is_on_npu = next(self.parameters()).device.type == 'npu'
    if self.config.context_parallel_size == 1 and not is_on_npu:
        return original(self, *args, **kwargs)
    return read_from_the_host(original, self, *args, **kwargs)


@PATCH.wraps(f'{_GATED_DELTA_NET}._resolve_cu_seqlens?')
def check_on_the_host(
    original: Original[Tensor | None],
    cu_seqlens_padded: Tensor | None,
    cu_seqlens_actual: Tensor | None,
    *args: object,
    **kwargs: object,
) -> Tensor | None:
    """Let upstream check the host copy. If it accepts the boundaries as they are, return the very tensor given."""
    boundaries = cu_seqlens_actual if cu_seqlens_padded is None else cu_seqlens_padded
    host_copy = run_state.notes_of(boundaries).host_copy
    if host_copy is None:
        return original(cu_seqlens_padded, cu_seqlens_actual, *args, **kwargs)

    resolved = original(None, host_copy, *args, **kwargs)
    if resolved is None:
        return None
    if torch.equal(resolved, host_copy):
        return boundaries
    # Upstream has corrected the boundaries, so the kernels need its correction on the device.
    return original(cu_seqlens_padded, cu_seqlens_actual, *args, **kwargs)
