"""Sorting tokens by expert, and back."""

import math

import torch
from torch import Tensor


def moe_permute(inp: Tensor, routing_map: Tensor, num_out_tokens: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns the tokens in expert order, and for each row its (expert, token) pair."""
    routes = routing_map.T.nonzero()
    return inp[routes[:, 1]], routes


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows, routes = moe_permute(inp, routing_map)
    return rows, probs[routes[:, 1], routes[:, 0]], routes


def moe_unpermute(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None = None, *, restore_shape: torch.Size
) -> Tensor:
    experts, tokens = row_id_map.unbind(1)
    rows = inp.float()
    if merging_probs is not None:
        rows = rows * merging_probs[tokens, experts, None].float()
    merged = rows.new_zeros(math.prod(restore_shape[:-1]), restore_shape[-1]).index_add(0, tokens, rows)
    return merged.to(inp.dtype).view(restore_shape)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    chunks = inp.split(split_sizes.tolist())
    return torch.cat([chunks[index] for index in sorted_index.tolist()])


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    rows, weights = (moe_sort_chunks_by_index(each, split_sizes, sorted_index) for each in (inp, probs))
    return rows, weights
