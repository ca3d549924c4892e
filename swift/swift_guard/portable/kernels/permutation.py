"""Implement Transformer Engine's functions that sort a MoE layer's tokens by expert, and merge them again.

A token can be routed to several experts, so the sorted tensor has one row per route, which is an (expert, token) pair.
"""

import math

import torch
from torch import Tensor


def moe_permute(inp: Tensor, routing_map: Tensor, num_out_tokens: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the tokens sorted by expert, as [routes, hidden], and each row's (expert, token) pair, as [routes, 2].

    `inp` is [tokens, hidden]. `routing_map` is [tokens, experts], and is true where the token goes to the expert.
    """
    routes = routing_map.T.nonzero()  # the transpose makes `nonzero` list the routes expert by expert
    token_ids = routes[:, 1]
    return inp[token_ids], routes


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort like `moe_permute`, and also pick each route's probability from `probs`, which is [tokens, experts]."""
    rows, routes = moe_permute(inp, routing_map)
    token_ids = routes[:, 1]
    expert_ids = routes[:, 0]
    return rows, probs[token_ids, expert_ids], routes


def moe_unpermute(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None = None, *, restore_shape: torch.Size
) -> Tensor:
    """Sum the rows of each token in fp32: [routes, hidden] in, `restore_shape` out.

    `row_id_map` has the routes from `moe_permute`. `merging_probs` is [tokens, experts], and weights the rows.
    """
    expert_ids, token_ids = row_id_map.unbind(1)  # both [routes]
    rows = inp.float()
    if merging_probs is not None:
        rows = rows * merging_probs[token_ids, expert_ids, None].float()

    token_count = math.prod(restore_shape[:-1])
    merged = rows.new_zeros(token_count, restore_shape[-1]).index_add(0, token_ids, rows)  # [tokens, hidden]
    return merged.to(inp.dtype).view(restore_shape)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Split the rows into chunks of `split_sizes`, and join the chunks in the order of `sorted_index`."""
    chunks = inp.split(split_sizes.tolist())
    return torch.cat([chunks[index] for index in sorted_index.tolist()])


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorder the chunks of the rows and of their probabilities in the same way."""
    sorted_rows = moe_sort_chunks_by_index(inp, split_sizes, sorted_index)
    sorted_probs = moe_sort_chunks_by_index(probs, split_sizes, sorted_index)
    return sorted_rows, sorted_probs
