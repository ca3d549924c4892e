"""Multiply each expert's run of tokens by that expert's matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _ExpertByExpert(torch.autograd.Function):
    """One node in the graph, however many experts there are, and no product for those without a token."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, counts: list[int], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, *weights)
        ctx.counts = counts
        runs = zip(tokens.split(counts), weights, counts, strict=True)
        products = [torch.matmul(run, weight.T) for run, weight, count in runs if count]
        return torch.cat(products) if products else tokens.new_empty(0, len(weights[0]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, *weights = ctx.saved_tensors
        token_grads, weight_grads = [], []
        runs = zip(tokens.split(ctx.counts), grad.split(ctx.counts), weights, ctx.needs_input_grad[2:], strict=True)
        for run, run_grad, weight, trained in runs:
            token_grads += [torch.matmul(run_grad, weight)] if len(run) else []
            # Without a token this gives zeros, as it must: Megatron's reducer waits for every gradient.
            weight_grads.append(torch.matmul(run_grad.T, run) if trained else None)
        return torch.cat(token_grads) if token_grads else torch.zeros_like(tokens), None, *weight_grads


def grouped_linear(tokens: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    return _ExpertByExpert.apply(tokens, [int(count) for count in counts], *weights)
