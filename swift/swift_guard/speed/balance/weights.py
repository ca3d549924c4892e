"""Give each token the weight in the loss that it has without balancing.

Some losses are a mean over the tokens of one micro-batch: the main loss with `--calculate_per_token_loss false`, the
MTP losses, and the NLL term of RPO. A token's weight then depends on the other samples in its micro-batch, which
balancing changes. The factors of this module restore the weight from the original micro-batch.

Nothing here waits for the device: tokens are counted in the data loader, and the factors travel with the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.speed.balance.schedule import MicroBatch
from swift_guard.upstream import (
    IGNORE_INDEX,
    Arguments,
    Array,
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

BATCH_KEY = 'swift_guard_weights'

# A tensor of weights is [head, kind, sequence]. Head 0 is the main loss, and the MTP heads follow it.
MAIN_HEAD = 0
# The two kinds: the factor for the value that is logged, and the factor for the gradient.
VALUE = 0
GRADIENT = 1


class LossWeighting(NamedTuple):
    """The properties of a job's loss that decide which weights its tokens need."""

    is_dpo: bool
    per_token_loss: bool
    mtp_heads: int
    rpo_alpha: float

    @classmethod
    def of(cls, args: Arguments, mtp_heads: int) -> 'LossWeighting':
        is_dpo = args.rlhf_type == 'dpo'
        rpo_alpha = 0
        if is_dpo and args.rpo_alpha:
            rpo_alpha = args.rpo_alpha
        return cls(is_dpo, bool(args.calculate_per_token_loss), mtp_heads, rpo_alpha)

    @property
    def needs_weights(self) -> bool:
        """Return whether any of the job's losses is a mean over the tokens of a micro-batch."""
        if self.mtp_heads or self.rpo_alpha:
            return True
        return not self.is_dpo and not self.per_token_loss

    def count_tokens(self, sample: Row) -> list[int]:
        """Count the sample's supervised tokens for the main loss, and then for each MTP head.

        For a DPO pair, the first count covers only the chosen response, as the NLL term of --rpo_alpha does.
        """
        label_keys = ('chosen_labels', 'rejected_labels') if self.is_dpo else ('labels',)
        is_supervised = [np.asarray(sample[key]) != IGNORE_INDEX for key in label_keys]

        # The main head predicts from the second token on, and each MTP head starts one token later.
        counts = [is_supervised[0][1:].sum()]
        for head in range(1, 1 + self.mtp_heads):
            counts.append(sum(mask[1 + head :].sum() for mask in is_supervised))
        return counts

    def weights(self, sample_counts: Array, original_counts: Array, count_ratio: float) -> Tensor:
        """Return one micro-batch's loss weights, as [head, kind, sequence]. The kinds are `VALUE` and `GRADIENT`.

        Both inputs are [sample, head]: each sample's own tokens, and all tokens of its original micro-batch.
        """
        batch_tokens = sample_counts.sum(0)[:, None].clip(min=1)
        original_tokens = original_counts.T.clip(min=1)
        # Upstream divides by this micro-batch's tokens. The factor replaces that divisor with the original one.
        values = batch_tokens / original_tokens
        if self.per_token_loss:  # noqa: SIM108
            # Upstream multiplies each MTP loss by the main head's token count, so that count is replaced too.
            gradients = values / values[MAIN_HEAD]
        else:
            # Megatron also divides by the number of micro-batches.
            gradients = values * count_ratio
        if self.is_dpo:
            # The patch computes RPO's term itself, as a weighted sum, so there is no divisor to replace.
            rpo_weights = count_ratio / original_tokens[MAIN_HEAD]
            values[MAIN_HEAD] = rpo_weights
            gradients[MAIN_HEAD] = rpo_weights

        weights = np.stack([values, gradients], 1)
        if self.is_dpo:
            # A batch holds all chosen responses, and then all rejected ones. RPO's term covers only the chosen ones.
            of_rejected = weights.copy()
            of_rejected[MAIN_HEAD] = 0
            weights = np.concatenate([weights, of_rejected], -1)
        return torch.tensor(weights, dtype=torch.float32)


@dataclass
class WeightedDataset:
    """A dataset that returns collated micro-batches with their weights, under `BATCH_KEY`."""

    dataset: Dataset
    weighting: LossWeighting
    collate: Callable[[list[Row]], Batch]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: MicroBatch) -> Batch:
        """Load and collate a micro-batch. torch's DataLoader calls this with each item of the batch sampler."""
        samples = [self.dataset[index] for index in indices]
        sample_counts = [self.weighting.count_tokens(sample) for sample in samples]

        # The other samples of the original micro-batches are loaded too, but only to count their tokens.
        counts_by_index = dict(zip(indices, sample_counts, strict=True))
        needed_indices: set[int] = set()
        for original_batch in indices.original_batches:
            needed_indices.update(original_batch)
        for index in needed_indices - counts_by_index.keys():
            counts_by_index[index] = self.weighting.count_tokens(self.dataset[index])

        original_counts = []
        for original_batch in indices.original_batches:
            original_counts.append([counts_by_index[index] for index in original_batch])
        original_totals = np.array(original_counts).sum(1)

        batch = self.collate(samples)
        weights = self.weighting.weights(np.array(sample_counts), original_totals, indices.count_ratio)
        return {**batch, BATCH_KEY: weights}


def already_collated(batch: Batch) -> Batch:
    """Return the batch unchanged. This is the collator of a `WeightedDataset`. A lambda could not be pickled."""
    return batch


def expand_to_tokens(weights: Tensor, labels: Tensor, packed: PackedSeqParams, args: Arguments) -> Tensor:
    """Turn weights of the shape [..., sequence] into weights that broadcast to this rank's labels."""
    if packed is None:  # each row of the labels is one sequence
        return weights[..., None]

    # Find each token's position in the complete packed batch, of which context parallelism gives this rank a shard.
    positions = torch.arange(labels.shape[-1], device=labels.device)
    if later_flag(args, 'cp_partition_mode') == 'zigzag':
        # A zigzag shard has the same fraction of every sequence, so the scaled position lies in the right sequence.
        positions = positions * args.context_parallel_size
    else:
        positions = positions + len(positions) * mpu.get_context_parallel_rank()

    sequence_ends = packed.cu_seqlens_q[1 : weights.shape[-1] + 1].long()
    sequence_of_token = torch.searchsorted(sequence_ends, positions, right=True)
    sequence_of_token = sequence_of_token.clamp(max=len(sequence_ends) - 1)  # padding may follow the last sequence
    return weights[..., sequence_of_token[None]]


def scale_gradient(losses: Tensor, factors: Tensor) -> Tensor:
    """Return the same losses, with their gradient multiplied by `factors`. The logged values stay the same."""
    if losses.requires_grad:
        losses = losses.clone()
        losses.register_hook(lambda gradient: (gradient * factors).to(gradient.dtype))
    return losses
