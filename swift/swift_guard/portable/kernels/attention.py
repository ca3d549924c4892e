"""Transformer Engine's attention interface on torch's scaled_dot_product_attention."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_guard.portable.kernels import context_parallel
from swift_guard.portable.support import refuse
from swift_guard.upstream import ProcessGroup


class SplitAlongDim:
    @staticmethod
    def apply(x: Tensor, dim: int, sizes: int | list[int]) -> tuple[Tensor, ...]:
        return torch.split(x, sizes, dim)


class DotProductAttention(torch.nn.Module):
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
        """Head sizes are accepted for upstream's sake; `forward` reads them from its inputs."""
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
        # A sink is one more score for each head, which takes its share of the softmax and has no value.
        self.softmax_offset: Tensor | None = None
        if softmax_type != 'vanilla':
            zeros = torch.zeros(num_attention_heads // tp_size, device=torch.cuda.current_device())
            self.softmax_offset = torch.nn.Parameter(zeros) if softmax_type == 'learnable' else zeros
        # Under sequence parallelism the default stream already differs between ranks.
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
        # On an NPU upstream gives the same boundaries again as the padded ones.
        no_change = {'cu_seqlens_q_padded': cu_seqlens_q, 'cu_seqlens_kv_padded': cu_seqlens_kv}
        given = {name: option for name, option in native_options.items() if option is not None}
        if requested := [name for name, option in given.items() if option is not no_change.get(name)]:
            refuse(f'The attention input {requested[0]}')
        mask_type = attn_mask_type or self.attn_mask_type
        layout = qkv_format or self.qkv_format
        causal = 'causal' in mask_type
        dropping = self.training and self.attention_dropout > 0
        with self._get_rng_state_tracker().fork() if dropping and self._get_rng_state_tracker else nullcontext():
            if layout == 'thd':
                if core_attention_bias is not None:
                    refuse('An attention bias on packed input')
                if max_seqlen_q and self._has_varlen_kernel(query, value, dropping):
                    lengths = (cu_seqlens_q, cu_seqlens_kv, int(max_seqlen_q), int(max_seqlen_kv or max_seqlen_q))
                    flash = torch.ops.aten._flash_attention_forward
                    output = flash(query, key, value, *lengths, 0.0, causal, False, scale=self.softmax_scale)[0]
                    return output.flatten(1)
                return self._attend_packed(query, key, value, cu_seqlens_q, cu_seqlens_kv, causal)
            if self.cp_group is not None:
                key, value = (self._whole_sequences(x, layout) for x in (key, value))
            if layout == 'sbhd':
                query, key, value = (x.transpose(0, 1) for x in (query, key, value))
            # As in Transformer Engine, the other mask types ignore a mask that is passed.
            hidden = attention_mask if mask_type.startswith(('padding', 'arbitrary')) else None
            output = self._attend(query, key, value, causal, hidden, core_attention_bias)
        return output.transpose(0, 1).contiguous() if layout == 'sbhd' else output

    def _has_varlen_kernel(self, query: Tensor, value: Tensor, dropping: bool) -> bool:
        """torch's own flash attention takes all sequences in one call, and leaves their bounds on the device."""
        size, plain = query.shape[-1], not dropping and self.cp_group is None and max(self.window_size or [0]) <= 0
        fits = query.element_size() == 2 and size == value.shape[-1] and size % 8 == 0 and size <= 256
        plain = plain and self.softmax_offset is None
        return plain and fits and query.device.type == 'cuda' and torch.cuda.get_device_capability()[0] in (8, 9)

    def _whole_sequences(self, x: Tensor, layout: str) -> Tensor:
        tokens = layout.index('s')
        gathered = context_parallel.gather(x.movedim(tokens, 0), self.cp_group)
        return context_parallel.in_order(gathered).movedim(0, tokens)

    def _query_positions(self, query: Tensor) -> Tensor:
        if self.cp_group is None:
            return torch.arange(query.shape[1], device=query.device)
        return context_parallel.positions(query.shape[1], self.cp_group.rank(), self.cp_group.size(), query.device)

    def _attend_packed(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor, causal: bool
    ) -> Tensor:
        ranks = 1 if self.cp_group is None else self.cp_group.size()

        def whole_sequences(x: Tensor) -> Sequence[Tensor]:
            if ranks == 1:
                return _unpack(x, cu_seqlens_kv)
            parts = _unpack(context_parallel.gather(x, self.cp_group), cu_seqlens_kv // ranks)
            return [context_parallel.in_order(part) for part in parts]

        pieces = zip(_unpack(query, cu_seqlens_q // ranks), whole_sequences(key), whole_sequences(value), strict=True)
        output = torch.cat([self._attend(q[None], k[None], v[None], causal)[0] for q, k, v in pieces])
        return F.pad(output, (0, 0, 0, len(query) - len(output)))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        hidden: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, heads, size] in, [batch, tokens, heads * size] out. `hidden` is true where masked."""
        left, right = self.window_size or (-1, -1)
        mask, sinks = None, self.softmax_offset
        if left >= 0 or (right >= 0 and not causal) or any(x is not None for x in (hidden, bias, sinks, self.cp_group)):
            positions = self._query_positions(query)
            mask = _band(positions, key.shape[1], left, 0 if causal else right)
            if hidden is not None:
                mask = mask & ~(hidden[..., positions, :] if hidden.shape[-2] > len(positions) else hidden)
            if bias is not None:
                mask = torch.where(mask, bias.to(query.dtype), -torch.inf)
            if sinks is not None:
                mask = _with_sinks(mask, sinks).to(query.dtype)
                key, value = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (key, value))
        # With enable_gqa, devices other than the CPU can fall back to holding the whole score matrix.
        copies = 1 if query.is_cpu else query.shape[2] // key.shape[2]
        key, value = (x.repeat_interleave(copies, dim=2) if copies > 1 else x for x in (key, value))
        dropout, grouped = self.attention_dropout if self.training else 0.0, query.shape[2] != key.shape[2]
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal and mask is None, scale=self.softmax_scale, enable_gqa=grouped
        )
        return output.transpose(1, 2).flatten(2)


def _with_sinks(mask: Tensor, sinks: Tensor) -> Tensor:
    """Scores to add, with a last column for a key of zeros."""
    added = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
    rows = torch.broadcast_shapes((1, len(sinks), 1), added.shape[:-1])
    return torch.cat([added.expand(*rows, -1), sinks.float()[:, None, None].expand(*rows, 1)], dim=-1)


def _unpack(tokens: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, ...]:
    ends = cu_seqlens.tolist()
    return tokens[: ends[-1]].split([end - start for start, end in pairwise(ends)])


def _band(query_positions: Tensor, keys: int, left: int, right: int) -> Tensor:
    """True where a key lies within `left` before and `right` after the query; -1 is no limit."""
    key_positions, queries = torch.arange(keys, device=query_positions.device), query_positions[:, None]
    first, last = queries - (left if left >= 0 else keys), queries + (right if right >= 0 else keys)
    return (first <= key_positions) & (key_positions <= last)
