"""Move tensors between a micro-batch's packed tokens and its distinct tokens.

Both directions are an `index_select`, so autograd adds up the gradients of a token's copies by itself.
"""

from swift_guard.common import run_state
from swift_guard.common.prefixes import TokenMap
from swift_guard.patching import Overlay
from swift_guard.upstream import Config, PackedSeqParams, Tensor, mcore, mpu, np, torch


class Selector:
    """A `TokenMap` on the device. Creating one does not wait for the device."""

    def __init__(self, token_map: TokenMap, device: 'torch.device', config: Config) -> None:
        self._distinct_of_packed = torch.from_numpy(token_map.distinct_of_packed).to(device, non_blocking=True)
        self._packed_of_distinct = torch.from_numpy(token_map.packed_of_distinct).to(device, non_blocking=True)
        self._is_sequence_parallel = config.sequence_parallel and config.tensor_model_parallel_size > 1
        self.token_map = token_map

    def to_packed(self, distinct: Tensor, dim: int = 0) -> Tensor:
        """Return a tensor with an entry for each packed token. The input has an entry for each distinct token."""
        return distinct.index_select(dim, self._distinct_of_packed)

    def to_distinct(self, packed: Tensor, dim: int = 0) -> Tensor:
        """Return a tensor with an entry for each distinct token. The input has an entry for each packed token."""
        return packed.index_select(dim, self._packed_of_distinct)

    def shard_to_packed(self, distinct: Tensor) -> Tensor:
        """Do `to_packed` for a tensor whose tokens sequence parallelism has split over the ranks."""
        return self._select_shard(distinct, self._distinct_of_packed)

    def shard_to_distinct(self, packed: Tensor) -> Tensor:
        """Do `to_distinct` for a tensor whose tokens sequence parallelism has split over the ranks."""
        return self._select_shard(packed, self._packed_of_distinct)

    def _select_shard(self, shard: Tensor, index: Tensor) -> Tensor:
        if not self._is_sequence_parallel:
            return shard.index_select(0, index)
        # Each rank selects other tokens from the gathered tensor, so the backward pass must sum over the ranks.
        gathered = mcore.tensor_parallel.gather_from_sequence_parallel_region(shard, tensor_parallel_output_grad=True)
        return gathered.index_select(0, own_shard(index))


def own_shard(tokens: Tensor) -> Tensor:
    """Return the part of the first dimension that sequence parallelism gives to this rank."""
    return tokens.chunk(mpu.get_tensor_model_parallel_world_size())[mpu.get_tensor_model_parallel_rank()]


def attach(tensor: Tensor, token_map: TokenMap, config: Config) -> None:
    """Note the map on a micro-batch's sequence boundaries for the decoder, or on its labels for the head."""
    run_state.note_on(tensor).selector = Selector(token_map, tensor.device, config)


class DistinctParams(Overlay):
    """The `packed_seq_params` that the layers get while they run on distinct tokens.

    A kernel that mixes tokens recognises this class, and is then called with `original` and with all packed tokens.
    Upstream keeps these parameters for a recomputation, so the same happens in the backward pass.
    """

    def __init__(self, original: PackedSeqParams, selector: Selector) -> None:
        token_map = selector.token_map
        host_boundaries = torch.from_numpy(token_map.boundaries)
        boundaries = host_boundaries.to(original.cu_seqlens_q.device, non_blocking=True)
        notes = run_state.note_on(boundaries)
        notes.shared_prefixes = token_map
        notes.host_copy = host_boundaries.detach()

        longest = int(np.diff(token_map.boundaries).max())
        replacements = {
            'cu_seqlens_q': boundaries,
            'cu_seqlens_kv': boundaries,
            'cu_seqlens_q_padded': boundaries,
            'cu_seqlens_kv_padded': boundaries,
            'max_seqlen_q': longest,
            'max_seqlen_kv': longest,
            'total_tokens': token_map.distinct_tokens,
        }
        in_use = {name: value for name, value in replacements.items() if getattr(original, name, None) is not None}
        super().__init__(original, **in_use)
        self.original = original
        self.selector = selector
        self.mixer_calls = 0  # how many calls of kernels that mix tokens have got all packed tokens
