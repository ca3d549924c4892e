"""Fit the lean head between Megatron's output layer and its loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swift_guard.speed.lean_head.cross_entropy import token_losses
from swift_guard.upstream import IGNORE_INDEX, Arguments, Batch, Model, later_flag, mcore, mcore_bridge, swift


@dataclass(frozen=True)
class Supervised:
    """Counted on the host, for this rank's part of a micro-batch."""

    tokens: int
    sequences: int

    @classmethod
    def count(cls, args: Arguments, data: Batch) -> 'Supervised':
        labels, bounds = data['labels'].roll(-1, -1), None
        if args.padding_free:
            positions = data['position_ids'] if data.get('text_position_ids') is None else data['text_position_ids']
            bounds = swift.megatron.utils.get_packed_seq_params(args, positions).cu_seqlens_q
        if args.context_parallel_size > 1:
            labels = mcore_bridge.utils.split_cp_inputs(labels, bounds, -1, later_flag(args, 'cp_partition_mode'))
        return cls(int((labels != IGNORE_INDEX).sum()), len(labels) if bounds is None else len(bounds) - 1)

    def after_shifts(self, shifts: int) -> int:
        """MTP shifts the labels, which brings one in at the end of a sequence, or of each of a shard's two chunks."""
        return self.tokens + 2 * shifts * self.sequences


@dataclass
class Deferred:
    """Stands in for the logits."""

    hidden: Tensor
    weight: Tensor
    correct: Any = None


def obstacle(model: Model) -> str | None:
    from mcore_bridge.model import GPTModel
    from megatron.core.tensor_parallel import ColumnParallelLinear

    if model.config.task_type != 'causal_lm':
        return f'--task_type {model.config.task_type} has no vocabulary head'
    if type(model.output_layer) is not ColumnParallelLinear or model.output_layer.bias is not None:
        return 'the output layer has an adapter, a bias or a class of its own'
    own = ('_forward_output_layer', 'compute_language_model_loss')
    if any(getattr(type(model), name) is not getattr(GPTModel, name) for name in own):
        return 'this model changes its logits after the output layer'
    if model.config.defer_embedding_wgrad_compute:
        return "the output layer's weight gradient is deferred"
    return None


def losses(model: Model, labels: Tensor, deferred: Deferred, at_most: int) -> Tensor:
    hidden, group = deferred.hidden, model.output_layer.tp_group
    if model.output_layer.sequence_parallel:
        hidden = mcore.tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
    else:
        hidden = mcore.tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
    # Hidden states are [tokens, batch, width], and labels [batch, tokens].
    sharing = group if group.size() > 1 else None
    results = token_losses(hidden.flatten(0, 1), deferred.weight, labels.T.flatten(), at_most, sharing)
    values, deferred.correct = (each.view(-1, len(labels)).T for each in results)
    return values.clone(memory_format=torch.contiguous_format)


def count_accepted(deferred: Deferred, labels: Tensor, mask: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    return (deferred.correct & mask.bool()).sum().float(), mask.bool().sum().float()
