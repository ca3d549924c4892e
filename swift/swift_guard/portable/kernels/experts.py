"""Multiply the tokens of each expert in a MoE layer by that expert's weight matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def grouped_linear(tokens: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """Apply each expert's weight to its tokens: [tokens, in_features] in, [tokens, out_features] out.

    The tokens are sorted by expert, and expert i has `counts[i]` of them. A weight is [out_features, in_features].
    """
    return _GroupedMatmul.apply(tokens, [int(count) for count in counts], *weights)


class _GroupedMatmul(torch.autograd.Function):
    """The products of all experts as one node in the autograd graph, however many experts there are."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, counts: list[int], *weights: Tensor) -> Tensor:
        """Compute one product for each expert that has tokens."""
        ctx.save_for_backward(tokens, *weights)
        ctx.counts = counts

        outputs = []
        for expert_tokens, weight, count in zip(tokens.split(counts), weights, counts, strict=True):
            if count > 0:
                outputs.append(torch.matmul(expert_tokens, weight.T))  # [count, out_features]
        if not outputs:
            out_features = len(weights[0])
            return tokens.new_empty(0, out_features)
        return torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the tokens, of `counts` (None) and of each weight."""
        tokens, *weights = ctx.saved_tensors
        weights_need_grad = ctx.needs_input_grad[2:]
        experts = zip(tokens.split(ctx.counts), grad.split(ctx.counts), weights, weights_need_grad, strict=True)

        token_grads = []
        weight_grads: list[Tensor | None] = []
        for expert_tokens, expert_grad, weight, needs_grad in experts:
            if len(expert_tokens) > 0:
                token_grads.append(torch.matmul(expert_grad, weight))  # [count, in_features]
            if needs_grad:
                # An expert without tokens gets zeros and not None, because Megatron's reducer waits for every gradient.
                weight_grads.append(torch.matmul(expert_grad.T, expert_tokens))  # [out_features, in_features]
            else:
                weight_grads.append(None)

        if not token_grads:
            return torch.zeros_like(tokens), None, *weight_grads
        return torch.cat(token_grads), None, *weight_grads
