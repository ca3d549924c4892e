"""Give each token the weight that it has in stock's micro-batch, for losses that average within one.

Nothing here waits for the device: tokens are counted in the loader, and their weights travel with the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from swift_guard.speed.balance.schedule import MicroBatch
from swift_guard.upstream import (
    IGNORE_INDEX,
    Arguments,
    Batch,
    Dataset,
    PackedSeqParams,
    Row,
    Tensor,
    later_flag,
    mpu,
    np,
    torch,
)

KEY = 'swift_guard_weights'


class Loss(NamedTuple):
    """What of a job's loss depends on which rows share a micro-batch."""

    pairs: bool
    per_token: bool
    mtp_heads: int
    rpo_alpha: float

    @classmethod
    def of(cls, args: Arguments, mtp_heads: int) -> 'Loss':
        pairs = args.rlhf_type == 'dpo'
        return cls(pairs, bool(args.calculate_per_token_loss), mtp_heads, (args.rpo_alpha or 0) if pairs else 0)

    @property
    def needs_weights(self) -> bool:
        return bool(self.mtp_heads or self.rpo_alpha or not (self.pairs or self.per_token))

    def counts(self, row: Row) -> list[int]:
        """The tokens that the main loss averages over, which for a pair is RPO's, and then those of each MTP head."""
        answers = [row['chosen_labels'], row['rejected_labels']] if self.pairs else [row['labels']]
        supervised = [np.asarray(labels) != IGNORE_INDEX for labels in answers]
        heads = [sum(each[1 + shift :].sum() for each in supervised) for shift in range(1, 1 + self.mtp_heads)]
        return [supervised[0][1:].sum(), *heads]

    def weights(self, own: Any, groups: Any, stretch: float) -> Tensor:
        """[head, value or gradient, sequence], from `counts` of each row and of stock's micro-batch that has it.

        They are factors on what upstream makes of this micro-batch, which it divides by its own counts.
        """
        own, groups = own.sum(0)[:, None].clip(min=1), groups.T.clip(min=1)
        values = own / groups
        gradients = values / values[0] if self.per_token else values * stretch
        if self.pairs:
            values[0] = gradients[0] = stretch / groups[0]
        both = np.stack([values, gradients], 1)
        if self.pairs:  # the chosen answers come first, and RPO has no others
            both = np.concatenate([both, both * (np.arange(len(both)) > 0)[:, None, None]], -1)
        return torch.tensor(both, dtype=torch.float32)


@dataclass
class Weighed:
    """A dataset whose batches also have their weights. It fetches the rest of stock's micro-batches to count them."""

    dataset: Dataset
    loss: Loss
    collate: Callable[[list[Row]], Batch]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, batch: MicroBatch) -> Batch:
        rows = [self.dataset[index] for index in batch]
        own = [self.loss.counts(row) for row in rows]
        counts = dict(zip(batch, own, strict=True))
        for other in {index for group in batch.groups for index in group} - counts.keys():
            counts[other] = self.loss.counts(self.dataset[other])
        groups = np.array([[counts[index] for index in group] for group in batch.groups]).sum(1)
        return {**self.collate(rows), KEY: self.loss.weights(np.array(own), groups, batch.stretch)}


def as_collated(batch: Batch) -> Batch:
    return batch


def by_token(weights: Tensor, labels: Tensor, packed: PackedSeqParams, args: Arguments) -> Tensor:
    """[..., sequence] in. What comes out broadcasts to this rank's labels."""
    if packed is None:
        return weights[..., None]
    places, shards = torch.arange(labels.shape[-1], device=labels.device), args.context_parallel_size
    # A zigzag shard has the same share of every sequence.
    zigzag = later_flag(args, 'cp_partition_mode') == 'zigzag'
    places = places * shards if zigzag else places + len(places) * mpu.get_context_parallel_rank()
    ends = packed.cu_seqlens_q[1 : weights.shape[-1] + 1].long()
    return weights[..., torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)[None]]


def with_gradient_times(losses: Tensor, factors: Tensor) -> Tensor:
    """The same values, so that what is logged stays as it is."""
    if losses.requires_grad:
        losses = losses.clone()
        losses.register_hook(lambda gradient: (gradient * factors).to(gradient.dtype))
    return losses
