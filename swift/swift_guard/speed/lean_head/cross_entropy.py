"""Cross-entropy from hidden states, one block of the vocabulary at a time.

Blocks of the vocabulary rather than of tokens: each part of the weight's gradient is then written once, and
tensor-parallel ranks talk only after their last block. The backward pass computes the logits again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from swift_guard.upstream import IGNORE_INDEX, ProcessGroup

# Logits in a block: enough to keep an accelerator busy, and few enough for a CPU's cache.
ACCELERATOR_BLOCK, CPU_BLOCK, NARROWEST = 1 << 27, 1 << 21, 256


def _blocks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each block's rows of the weight, its fp32 logits, each target's column, and whether the target lies in it."""
    budget = CPU_BLOCK if hidden.device.type == 'cpu' else ACCELERATOR_BLOCK
    width = max(1, budget // len(hidden) // NARROWEST) * NARROWEST
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        logits = torch.matmul(hidden, weight[rows].T).float()
        columns = (targets - start).clamp(0, logits.shape[1] - 1)
        yield rows, logits, columns, columns == targets - start


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, group: ProcessGroup | None
    ) -> tuple[Tensor, Tensor]:
        targets = targets[:, None] - (group.rank() * len(weight) if group else 0)
        largest = hidden.new_full(targets.shape, -torch.inf, dtype=torch.float32)
        total, picked = torch.zeros_like(largest), torch.zeros_like(largest)
        for _, logits, columns, inside in _blocks(hidden, weight, targets):
            picked = torch.where(inside, logits.gather(1, columns), picked)
            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            total = total * (before - largest).exp() + logits.sub_(largest).exp_().sum(1, keepdim=True)
        if group:
            own = largest.clone()
            torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, group)
            sums = torch.stack([total * (own - largest).exp(), picked])
            torch.distributed.all_reduce(sums, group=group)
            total, picked = sums
        ctx.save_for_backward(hidden, weight, targets, largest + total.log())
        ctx.mark_non_differentiable(correct := (picked == largest)[:, 0])
        return (total.log() + (largest - picked))[:, 0], correct

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, _: object) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for rows, logits, columns, inside in _blocks(hidden, weight, targets):
            errors = logits.sub_(normaliser).exp_().scatter_add_(1, columns, -inside.float())
            errors = errors.mul_(loss_grad[:, None]).to(hidden.dtype)
            hidden_grad += torch.matmul(errors, weight[rows])
            if weight_grad is not None:
                weight_grad[rows] = torch.matmul(errors.T, hidden)
        return hidden_grad.to(hidden.dtype), weight_grad, None, None


def token_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, at_most: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """[tokens, width] and [tokens] in. Each token's loss, 0 if it is not supervised, and whether it was predicted.

    `at_most` bounds the supervised tokens, so that their number need not be read from the device. `group` shares the
    vocabulary, and the gradient of `hidden` is this rank's part of the sum.
    """
    # One row at least: Megatron's reducer waits for every gradient.
    chosen = torch.argsort((labels == IGNORE_INDEX).float(), stable=True)[: max(1, at_most)]
    targets = labels[chosen]
    losses, correct = _CrossEntropy.apply(hidden.index_select(0, chosen), weight, targets, group)
    losses = torch.where(targets != IGNORE_INDEX, losses, 0)
    losses, correct = (each.new_zeros(len(labels)).scatter(0, chosen, each) for each in (losses, correct))
    return losses, correct
