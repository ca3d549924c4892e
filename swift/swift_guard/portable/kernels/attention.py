"""Implement Transformer Engine's `DotProductAttention` with torch's `scaled_dot_product_attention`.

`qkv_format` names the layout of the inputs, with one letter per axis:

    sbhd    [tokens, batch, heads, head_size]
    bshd    [batch, tokens, heads, head_size]
    thd     [tokens, heads, head_size], for packed sequences whose boundaries are in `cu_seqlens`

The output has the same layout, with its last two axes merged. Keys and values may have fewer heads than the queries.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_guard.common import run_state
from swift_guard.portable.kernels import context_parallel
from swift_guard.portable.support import refuse
from swift_guard.upstream import ProcessGroup

_UNLIMITED = -1  # Transformer Engine's value for a side of the sliding window that has no limit

# What torch's own flash-attention kernel needs.
_FLASH_HEAD_SIZE_MULTIPLE = 8
_FLASH_MAX_HEAD_SIZE = 256
_FLASH_COMPUTE_CAPABILITIES = (8, 9)  # the major versions of Ampere and Hopper


class SplitAlongDim:
    """A replacement for Transformer Engine's autograd function of this name."""

    @staticmethod
    def apply(x: Tensor, dim: int, sizes: int | list[int]) -> tuple[Tensor, ...]:
        return torch.split(x, sizes, dim)


class DotProductAttention(torch.nn.Module):
    """Softmax attention, with packed sequences, sliding windows, attention sinks and context parallelism."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        *,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        attn_mask_type: str = 'causal',
        qkv_format: str = 'sbhd',
        window_size: tuple[int, int] | None = None,
        softmax_scale: float | None = None,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_size: int = 1,
        tp_group: ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = 'self',
        cp_group: ProcessGroup | None = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str = 'p2p',
        softmax_type: str = 'vanilla',
        **native_options: object,
    ) -> None:
        """Store the options. The head sizes are not stored, because `forward` reads them from its inputs."""
        super().__init__()
        if native_options:
            refuse(f'The attention option {next(iter(native_options))}')
        if cp_comm_type == 'a2a+p2p':
            refuse('Hierarchical context parallelism')

        self.cp_group: Any = cp_group
        self.attention_dropout = attention_dropout
        self.attn_mask_type = attn_mask_type
        self.qkv_format = qkv_format
        self.window_size = window_size
        self.softmax_scale = softmax_scale

        # An attention sink is one more score per head. It takes its share of the softmax, but adds no value.
        self.softmax_offset: Tensor | None = None
        if softmax_type != 'vanilla':
            sinks = torch.zeros(num_attention_heads // tp_size, device=torch.cuda.current_device())  # [heads]
            if softmax_type == 'learnable':
                sinks = torch.nn.Parameter(sinks)
            self.softmax_offset = sinks

        # The tracker gives each tensor-parallel rank its own dropout mask. Under sequence parallelism it is not needed,
        # because the default generator already differs between the ranks.
        self._get_rng_state_tracker = None if sequence_parallel else get_rng_state_tracker

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *,
        attn_mask_type: str | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_kv: Any = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        core_attention_bias: Tensor | None = None,
        core_attention_bias_type: str = 'no_bias',
        **native_options: object,
    ) -> Tensor:
        """Return the attention output. `attention_mask` is true where a query must not attend to a key."""
        _refuse_native_inputs(native_options, cu_seqlens_q, cu_seqlens_kv)
        mask_type = attn_mask_type or self.attn_mask_type
        layout = qkv_format or self.qkv_format
        causal = 'causal' in mask_type

        # As in Transformer Engine, the other mask types ignore a mask that is passed.
        if not mask_type.startswith(('padding', 'arbitrary')):
            attention_mask = None

        with self._dropout_generator():
            if layout != 'thd':
                return self._attend_padded(query, key, value, layout, causal, attention_mask, core_attention_bias)

            if core_attention_bias is not None:
                refuse('An attention bias on packed input')
            if not max_seqlen_q or not self._can_use_flash_kernel(query, value, causal):
                return self._attend_packed(query, key, value, cu_seqlens_q, cu_seqlens_kv, causal)

            # torch's flash kernel takes all sequences in one call, and does not copy their boundaries to the host.
            results = torch.ops.aten._flash_attention_forward(
                query,
                key,
                value,
                cu_seqlens_q,
                cu_seqlens_kv,
                int(max_seqlen_q),
                int(max_seqlen_kv or max_seqlen_q),
                0.0,  # dropout
                causal,
                False,  # whether to return a debug mask
                scale=self.softmax_scale,
            )
            return results[0].flatten(1)  # [tokens, heads * head_size]

    def _uses_dropout(self) -> bool:
        return self.training and self.attention_dropout > 0

    def _dropout_generator(self) -> AbstractContextManager[object]:
        """Return a context in which dropout draws from this tensor-parallel rank's own generator."""
        if self._uses_dropout() and self._get_rng_state_tracker:
            return self._get_rng_state_tracker().fork()
        return nullcontext()

    def _has_window(self, causal: bool) -> bool:
        """Return whether the sliding window hides any key that a causal mask would not hide anyway."""
        left, right = self.window_size or (_UNLIMITED, _UNLIMITED)
        return left > _UNLIMITED or (right > _UNLIMITED and not causal)

    def _can_use_flash_kernel(self, query: Tensor, value: Tensor, causal: bool) -> bool:
        """Return whether torch's flash kernel for packed sequences supports these options, inputs and device."""
        has_window = self._has_window(causal)
        if self._uses_dropout() or has_window or self.cp_group is not None or self.softmax_offset is not None:
            return False

        is_half_precision = query.element_size() == 2
        head_size = query.shape[-1]
        if not is_half_precision or head_size != value.shape[-1]:
            return False
        if head_size % _FLASH_HEAD_SIZE_MULTIPLE != 0 or head_size > _FLASH_MAX_HEAD_SIZE:
            return False
        return query.device.type == 'cuda' and torch.cuda.get_device_capability()[0] in _FLASH_COMPUTE_CAPABILITIES

    def _attend_padded(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: str,
        causal: bool,
        masked_out: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        """Compute attention for a padded batch, whose layout is `sbhd` or `bshd`."""
        if self.cp_group is not None:
            key = self._gather_padded(key, layout)
            value = self._gather_padded(value, layout)
        if layout != 'sbhd':
            return self._attend(query, key, value, causal, masked_out, bias)

        query = query.transpose(0, 1)  # [batch, tokens, heads, head_size]
        key = key.transpose(0, 1)
        value = value.transpose(0, 1)
        output = self._attend(query, key, value, causal, masked_out, bias)
        return output.transpose(0, 1).contiguous()  # [tokens, batch, heads * head_size]

    def _gather_padded(self, keys_or_values: Tensor, layout: str) -> Tensor:
        """Return the keys or values of all context-parallel ranks, in the order of the sequence."""
        token_axis = layout.index('s')
        gathered = context_parallel.gather(keys_or_values.movedim(token_axis, 0), self.cp_group)
        return context_parallel.restore_order(gathered).movedim(0, token_axis)

    def _attend_packed(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor, causal: bool
    ) -> Tensor:
        """Compute attention for packed sequences, one sequence at a time."""
        cu_seqlens_q = run_state.on_the_host(cu_seqlens_q)
        cu_seqlens_kv = run_state.on_the_host(cu_seqlens_kv)

        # The boundaries count the tokens of all context-parallel ranks. Each rank has an equal share of each sequence.
        cp_size = 1 if self.cp_group is None else self.cp_group.size()
        queries = _split_sequences(query, cu_seqlens_q // cp_size)
        keys = self._gather_packed(key, cu_seqlens_kv, cp_size)
        values = self._gather_packed(value, cu_seqlens_kv, cp_size)

        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            batch_of_one = self._attend(q[None], k[None], v[None], causal)  # [1, length, heads * head_size]
            outputs.append(batch_of_one[0])
        output = torch.cat(outputs)

        # Tokens after the last boundary belong to no sequence, and get zeros.
        return F.pad(output, (0, 0, 0, len(query) - len(output)))  # [tokens, heads * head_size]

    def _gather_packed(self, keys_or_values: Tensor, cu_seqlens: Tensor, cp_size: int) -> Sequence[Tensor]:
        """Return the complete keys or values of each sequence, as [length, kv_heads, head_size]."""
        if cp_size == 1:
            return _split_sequences(keys_or_values, cu_seqlens)
        gathered = context_parallel.gather(keys_or_values, self.cp_group)  # [tokens, ranks, kv_heads, head_size]
        sequences = _split_sequences(gathered, cu_seqlens // cp_size)
        return [context_parallel.restore_order(sequence) for sequence in sequences]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        masked_out: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Compute attention: [batch, tokens, heads, head_size] in, [batch, tokens, heads * head_size] out."""
        mask = self._build_mask(query, key.shape[1], causal, masked_out, bias)
        if self.softmax_offset is not None:
            # The sink is one more token, whose key and value are zeros. Its score comes from the mask alone.
            key = F.pad(key, (0, 0, 0, 0, 0, 1))  # [batch, tokens + 1, kv_heads, head_size]
            value = F.pad(value, (0, 0, 0, 0, 0, 1))

        # With `enable_gqa`, devices other than the CPU can fall back to a kernel that stores the full score matrix.
        # So on those devices, each query head gets its own copy of the keys and values.
        queries_per_key = query.shape[2] // key.shape[2]
        if queries_per_key > 1 and not query.is_cpu:
            key = key.repeat_interleave(queries_per_key, dim=2)  # [batch, tokens, heads, head_size]
            value = value.repeat_interleave(queries_per_key, dim=2)

        output = F.scaled_dot_product_attention(
            query.transpose(1, 2),  # [batch, heads, tokens, head_size]
            key.transpose(1, 2),
            value.transpose(1, 2),
            mask,
            self.attention_dropout if self.training else 0.0,
            causal and mask is None,  # an explicit mask is already causal
            scale=self.softmax_scale,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        return output.transpose(1, 2).flatten(2)

    def _build_mask(
        self, query: Tensor, key_count: int, causal: bool, masked_out: Tensor | None, bias: Tensor | None
    ) -> Tensor | None:
        """Return a [..., queries, keys] mask for torch's attention, or None if its `is_causal` option is enough.

        A boolean mask is true where a query attends to a key. With a bias or sinks, the mask holds scores to add.
        """
        left, right = self.window_size or (_UNLIMITED, _UNLIMITED)
        sinks = self.softmax_offset
        has_window = self._has_window(causal)
        if not has_window and masked_out is None and bias is None and sinks is None and self.cp_group is None:
            return None

        if causal:
            right = 0
        positions = self._query_positions(query)  # [queries]
        mask = _window_mask(positions, key_count, left, right)  # [queries, keys]
        if masked_out is not None:
            if masked_out.shape[-2] > len(positions):  # it has rows for the queries of all context-parallel ranks
                masked_out = masked_out[..., positions, :]
            mask = mask & ~masked_out
        if bias is not None:
            mask = torch.where(mask, bias.to(query.dtype), -torch.inf)
        if sinks is not None:
            mask = _append_sink_column(mask, sinks).to(query.dtype)
        return mask

    def _query_positions(self, query: Tensor) -> Tensor:
        """Return the position of each of this rank's queries in the complete sequence."""
        query_count = query.shape[1]
        if self.cp_group is None:
            return torch.arange(query_count, device=query.device)
        return context_parallel.positions(query_count, self.cp_group.rank(), self.cp_group.size(), query.device)


def _refuse_native_inputs(inputs: dict[str, object], cu_seqlens_q: Tensor | None, cu_seqlens_kv: Tensor | None) -> None:
    """Raise if `forward` was given an input that only the native kernels implement."""
    # On an NPU, upstream passes the ordinary boundaries again as the padded ones, which changes nothing.
    harmless = {'cu_seqlens_q_padded': cu_seqlens_q, 'cu_seqlens_kv_padded': cu_seqlens_kv}
    for name, value in inputs.items():
        if value is not None and value is not harmless.get(name):
            refuse(f'The attention input {name}')


def _split_sequences(tokens: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, ...]:
    """Split [tokens, ...] into one [length, ...] per sequence. Drop any tokens after the last boundary."""
    boundaries = cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise(boundaries)]
    return tokens[: boundaries[-1]].split(lengths)


def _window_mask(query_positions: Tensor, key_count: int, left: int, right: int) -> Tensor:
    """Return a [queries, keys] mask that is true from `left` keys before each query to `right` keys after it."""
    # A side without a limit reaches every key.
    if left < 0:
        left = key_count
    if right < 0:
        right = key_count

    key_positions = torch.arange(key_count, device=query_positions.device)  # [keys]
    queries = query_positions[:, None]  # [queries, 1]
    first_key = queries - left
    last_key = queries + right
    return (first_key <= key_positions) & (key_positions <= last_key)


def _append_sink_column(mask: Tensor, sinks: Tensor) -> Tensor:
    """Return the mask as scores to add, [batch, heads, queries, keys + 1], with each head's sink in the last column."""
    is_boolean = mask.dtype == torch.bool
    scores = torch.where(mask, 0.0, -torch.inf) if is_boolean else mask.float()

    leading_shape = torch.broadcast_shapes((1, len(sinks), 1), scores.shape[:-1])  # [batch, heads, queries]
    key_columns = scores.expand(*leading_shape, -1)
    sink_column = sinks.float()[:, None, None].expand(*leading_shape, 1)
    return torch.cat([key_columns, sink_column], dim=-1)
