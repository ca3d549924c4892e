"""Supply the extra inputs that some DPO losses need.

The formulas are upstream's, in `DPOTrainer.dpo_loss`. The Megatron trainer passes that function only four summed
log-probabilities. `ipo` and `sft` also need the response lengths, `bco_pair` needs a running mean of the reward, and
`discopop` needs a temperature.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from swift_guard.upstream import IGNORE_INDEX, PackedSeqParams, T, Tensor, dist, mpu, torch

# DiscoPOP's temperature. This is the default of `swift rlhf`; Megatron's arguments have no such flag.
DISCOPOP_TAU = 0.05


def response_lengths(labels: Tensor, packed_seq_params: PackedSeqParams) -> Tensor:
    """Return the number of supervised tokens in each sequence. The count stays on the device."""
    cp_group = mpu.get_context_parallel_group()
    is_supervised = labels != IGNORE_INDEX

    if packed_seq_params is None:
        lengths = is_supervised.sum(-1).float()
    else:
        # The sequences lie one after another, and this rank holds 1/CP of each one.
        num_sequences = len(packed_seq_params.seq_lens)
        boundaries = packed_seq_params.cu_seqlens_q[: num_sequences + 1] // cp_group.size()
        # With a 0 in front, running_count[i] is the number of supervised tokens before position i.
        running_count = torch.nn.functional.pad(is_supervised.flatten().cumsum(0), (1, 0))
        count_at_boundaries = running_count[boundaries.long()]
        lengths = (count_at_boundaries[1:] - count_at_boundaries[:-1]).float()

    if cp_group.size() > 1:
        dist.all_reduce(lengths, group=cp_group)
    return lengths


class RewardMean:
    """The mean reward of all training so far, which `bco_pair` subtracts as a baseline.

    This class replaces trl's `RunningMoments`, which would wait for the device in every micro-batch.
    """

    def __init__(self) -> None:
        self.mean: Tensor | float = 0.0
        self._updates = 0

    def update(self, reward: Tensor) -> None:
        """Add one micro-batch's reward, averaged over the data-parallel ranks, to the running mean."""
        if not torch.is_grad_enabled():  # An evaluation must not change the training.
            return
        dp_group = mpu.get_data_parallel_group()
        total = reward.clone()
        dist.all_reduce(total, group=dp_group)
        self._updates += 1
        self.mean = self.mean + (total / dp_group.size() - self.mean) / self._updates


def compute(dpo_loss: Callable[..., T], trainer: Any, logps: list[Tensor], lengths: Tensor | None) -> T:
    """Call upstream's `dpo_loss` with the job's loss type, and with all that this type needs.

    Args:
        dpo_loss: Upstream's `DPOTrainer.dpo_loss`.
        trainer: Upstream's `DummyDPOTrainer`, which holds the loss's settings.
        logps: Summed log-probabilities: the policy's of the chosen and of the rejected responses, then the reference's.
        lengths: The lengths of the chosen responses, then of the rejected ones. None if the loss does not need them.
    """
    model_output = {}
    if lengths is not None:
        chosen_lengths, rejected_lengths = lengths.chunk(2)
        # `sft` is the chosen responses' cross-entropy per token.
        model_output['nll_loss'] = -logps[0].sum() / chosen_lengths.sum().clamp_min(1)
        if trainer.loss_type == 'ipo':
            # `ipo` compares log-probabilities per token, and not their sums.
            divisors = [chosen_lengths, rejected_lengths, chosen_lengths, rejected_lengths]
            logps = [logp / length.clamp_min(1) for logp, length in zip(logps, divisors, strict=True)]

    # `dpo_loss` reads these two attributes, which the dummy trainer lacks.
    vars(trainer).setdefault('running', RewardMean())
    vars(trainer).setdefault('args', SimpleNamespace(discopop_tau=DISCOPOP_TAU))
    return dpo_loss(trainer, *logps, trainer.loss_type, model_output)
