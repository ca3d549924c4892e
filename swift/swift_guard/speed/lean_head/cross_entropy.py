"""Compute cross-entropy from hidden states, one block of the vocabulary at a time.

The blocks divide the vocabulary and not the tokens. Each part of the weight's gradient is then written only once, and
tensor-parallel ranks communicate only after their last block. The backward pass computes the logits again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swift_guard.upstream import IGNORE_INDEX, ProcessGroup

# The number of logits in a block.
ACCELERATOR_BLOCK = 1 << 27  # 512 MiB in fp32, which is enough to keep an accelerator busy
CPU_BLOCK = 1 << 21  # 8 MiB in fp32, which is small enough for a CPU's cache
# The number of vocabulary entries in a block is a multiple of this.
WIDTH_MULTIPLE = 256


class _Block(NamedTuple):
    """The logits of all tokens for one part of the vocabulary."""

    vocabulary: slice  # the rows of the weight
    logits: Tensor  # [tokens, block width], in fp32. The caller may overwrite them
    target_column: Tensor  # [tokens, 1]: the column of each token's target, clamped to the block
    has_target: Tensor  # [tokens, 1]: whether the target really is in this block


def _blocks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[_Block]:
    """Compute the logits block by block."""
    logits_per_block = CPU_BLOCK if hidden.device.type == 'cpu' else ACCELERATOR_BLOCK
    width = max(1, logits_per_block // len(hidden) // WIDTH_MULTIPLE) * WIDTH_MULTIPLE
    for start in range(0, len(weight), width):
        vocabulary = slice(start, start + width)
        logits = torch.matmul(hidden, weight[vocabulary].T).float()
        offset = targets - start
        target_column = offset.clamp(0, logits.shape[1] - 1)
        yield _Block(vocabulary, logits, target_column, has_target=target_column == offset)


class _CrossEntropy(torch.autograd.Function):
    """The output layer and the cross-entropy as one operation, which saves no logits for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, group: ProcessGroup | None
    ) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether its target has the highest logit."""
        vocabulary_start = group.rank() * len(weight) if group else 0
        targets = targets[:, None] - vocabulary_start

        # An online softmax: `exp_sum` is the sum of exp(logit - max_logit) over the blocks so far.
        max_logit = hidden.new_full(targets.shape, -torch.inf, dtype=torch.float32)
        exp_sum = torch.zeros_like(max_logit)
        target_logit = torch.zeros_like(max_logit)
        for _, logits, target_column, has_target in _blocks(hidden, weight, targets):
            target_logit = torch.where(has_target, logits.gather(1, target_column), target_logit)
            previous_max = max_logit
            max_logit = torch.maximum(max_logit, logits.amax(1, keepdim=True))
            exp_sum = exp_sum * (previous_max - max_logit).exp()
            exp_sum = exp_sum + logits.sub_(max_logit).exp_().sum(1, keepdim=True)

        if group:
            # Combine the ranks' parts of the vocabulary. `target_logit` is 0 on all ranks but the target's.
            local_max = max_logit.clone()
            torch.distributed.all_reduce(max_logit, torch.distributed.ReduceOp.MAX, group)
            sums = torch.stack([exp_sum * (local_max - max_logit).exp(), target_logit])
            torch.distributed.all_reduce(sums, group=group)
            exp_sum, target_logit = sums

        log_exp_sum = exp_sum.log()
        log_normaliser = max_logit + log_exp_sum
        ctx.save_for_backward(hidden, weight, targets, log_normaliser)
        is_correct = (target_logit == max_logit)[:, 0]
        ctx.mark_non_differentiable(is_correct)
        losses = log_exp_sum + (max_logit - target_logit)
        return losses[:, 0], is_correct

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, _: object) -> tuple[Tensor, Tensor | None, None, None]:
        """Return the gradients of the hidden states and, unless it is frozen, of the weight."""
        hidden, weight, targets, log_normaliser = ctx.saved_tensors
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for vocabulary, logits, target_column, has_target in _blocks(hidden, weight, targets):
            # The gradient of the logits is softmax(logits) - one_hot(target). It overwrites the logits, to save memory.
            logits_grad = logits.sub_(log_normaliser).exp_()
            logits_grad.scatter_add_(1, target_column, -has_target.float())
            logits_grad = logits_grad.mul_(loss_grad[:, None]).to(hidden.dtype)
            hidden_grad += torch.matmul(logits_grad, weight[vocabulary])
            if weight_grad is not None:
                weight_grad[vocabulary] = torch.matmul(logits_grad.T, hidden)
        return hidden_grad.to(hidden.dtype), weight_grad, None, None


def token_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, max_supervised: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, which is 0 if the token is not supervised, and whether it was predicted correctly.

    `hidden` is [tokens, width], and `labels` is [tokens]. `max_supervised` is an upper bound on the supervised tokens,
    so that their number need not be read from the device. The ranks of `group` each hold a part of the vocabulary. The
    gradient of `hidden` is then only this rank's term of the sum over the group.
    """
    # Sorting moves the supervised tokens to the front. Unlike a boolean index, it needs no device sync.
    supervised_first = torch.argsort((labels == IGNORE_INDEX).float(), stable=True)
    # Take at least one token, because Megatron's gradient reducer waits for the gradient of every parameter.
    selected = supervised_first[: max(1, max_supervised)]
    targets = labels[selected]
    losses, is_correct = _CrossEntropy.apply(hidden.index_select(0, selected), weight, targets, group)
    losses = torch.where(targets != IGNORE_INDEX, losses, 0)

    all_losses = losses.new_zeros(len(labels)).scatter(0, selected, losses)
    all_is_correct = is_correct.new_zeros(len(labels)).scatter(0, selected, is_correct)
    return all_losses, all_is_correct
