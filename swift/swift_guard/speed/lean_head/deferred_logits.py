"""Connect chunked cross-entropy to Megatron, which calls the output layer and the loss as two separate steps.

The patched output layer returns its inputs as `DeferredLogits`. The patched loss then does the work of both steps.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swift_guard.speed.lean_head.cross_entropy import token_losses
from swift_guard.upstream import IGNORE_INDEX, Arguments, Batch, Model, later_flag, mcore, mcore_bridge, swift


@dataclass(frozen=True)
class SupervisedCount:
    """The number of supervised tokens in this rank's part of a micro-batch, and the number of its sequences."""

    tokens: int
    sequences: int

    @classmethod
    def of_batch(cls, args: Arguments, data: Batch) -> 'SupervisedCount':
        """Count a batch on the host. The labels are shifted and split as upstream's `prepare_batch` will do."""
        labels = data['labels'].roll(-1, -1)
        boundaries = None
        if args.padding_free:
            positions = data.get('text_position_ids')
            if positions is None:
                positions = data['position_ids']
            boundaries = swift.megatron.utils.get_packed_seq_params(args, positions).cu_seqlens_q
        if args.context_parallel_size > 1:
            labels = mcore_bridge.utils.split_cp_inputs(labels, boundaries, -1, later_flag(args, 'cp_partition_mode'))

        tokens = int((labels != IGNORE_INDEX).sum())
        sequences = len(labels) if boundaries is None else len(boundaries) - 1
        return cls(tokens, sequences)

    def upper_bound(self, shifts: int) -> int:
        """Return the most supervised tokens that there can be after MTP has shifted the labels this many times.

        Each shift brings in one new label at the end of a sequence. Under context parallelism a rank holds two chunks
        of each sequence, and each chunk gets a new label.
        """
        return self.tokens + 2 * shifts * self.sequences


@dataclass
class DeferredLogits:
    """A placeholder for the logits, which holds the inputs of the output layer."""

    hidden: Tensor
    weight: Tensor
    is_correct: Any = None  # whether each token was predicted correctly. `compute_losses` sets this


def model_obstacle(model: Model) -> str | None:
    """Return why this model's logits cannot be deferred, or None if they can."""
    from mcore_bridge.model import GPTModel
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if model.config.task_type != 'causal_lm':
        return f'with --task_type {model.config.task_type}, the model computes no logits over the vocabulary'
    if type(model.output_layer) is not ColumnParallelLinear or model.output_layer.bias is not None:
        return 'the output layer has an adapter, a bias or a custom class'
    for method in ('_forward_output_layer', 'compute_language_model_loss'):
        if getattr(type(model), method) is not getattr(GPTModel, method):
            return 'this model changes its logits after the output layer'
    if model.config.defer_embedding_wgrad_compute:
        return "defer_embedding_wgrad_compute is on, so Megatron computes the output layer's weight gradient itself"
    return None


def compute_losses(model: Model, labels: Tensor, deferred: DeferredLogits, max_supervised: int) -> Tensor:
    """Return each token's loss as [batch, tokens], as Megatron's `compute_language_model_loss` does."""
    # Do the output layer's communication. In the backward pass, both calls sum the gradient over the group.
    group = model.output_layer.tp_group
    if model.output_layer.sequence_parallel:
        hidden = mcore.tensor_parallel.gather_from_sequence_parallel_region(deferred.hidden, group=group)
    else:
        hidden = mcore.tensor_parallel.copy_to_tensor_model_parallel_region(deferred.hidden, group=group)

    # Hidden states are [tokens, batch, width], but labels are [batch, tokens].
    vocabulary_group = group if group.size() > 1 else None
    losses, is_correct = token_losses(
        hidden.flatten(0, 1), deferred.weight, labels.T.flatten(), max_supervised, vocabulary_group
    )
    batch_size = len(labels)
    deferred.is_correct = is_correct.view(-1, batch_size).T
    return losses.view(-1, batch_size).T.clone(memory_format=torch.contiguous_format)


def count_accepted(deferred: DeferredLogits, labels: Tensor, mask: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    """Count an MTP head's correct predictions and all its predictions, in place of Megatron's count from the logits."""
    correct = (deferred.is_correct & mask.bool()).sum().float()
    total = mask.bool().sum().float()
    return correct, total
