"""What each of DPO's losses needs beyond the four summed log-probabilities that Megatron's trainer passes."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from swift_guard.upstream import IGNORE_INDEX, PackedSeqParams, T, Tensor, dist, mpu, torch

DISCOPOP_TAU = 0.05  # the default of `swift rlhf`; Megatron's arguments have no such flag


def answer_lengths(labels: Tensor, packed_seq_params: PackedSeqParams) -> Tensor:
    """The supervised tokens of each sequence, counted on the device."""
    group, supervised = mpu.get_context_parallel_group(), labels != IGNORE_INDEX
    if packed_seq_params is None:
        lengths = supervised.sum(-1).float()
    else:
        bounds = packed_seq_params.cu_seqlens_q[: len(packed_seq_params.seq_lens) + 1] // group.size()
        before = torch.nn.functional.pad(supervised.flatten().cumsum(0), (1, 0))[bounds.long()]
        lengths = (before[1:] - before[:-1]).float()
    if group.size() > 1:
        dist.all_reduce(lengths, group=group)
    return lengths


class RewardMean:
    """BCO's baseline: the mean reward of all training so far. trl's own would wait for the device."""

    def __init__(self) -> None:
        self.mean: Tensor | float = 0.0
        self._updates = 0

    def update(self, reward: Tensor) -> None:
        if not torch.is_grad_enabled():  # an evaluation must not change the training
            return
        group, total = mpu.get_data_parallel_group(), reward.clone()
        dist.all_reduce(total, group=group)
        self._updates += 1
        self.mean = self.mean + (total / group.size() - self.mean) / self._updates


def compute(dpo_loss: Callable[..., T], trainer: Any, logps: list[Tensor], lengths: Tensor | None) -> T:
    """`logps` are the policy's chosen and rejected, then the reference's. `trainer` is upstream's dummy one."""
    outputs = {}
    if lengths is not None:
        chosen, rejected = lengths.chunk(2)
        outputs['nll_loss'] = -logps[0].sum() / chosen.sum().clamp_min(1)
        if trainer.loss_type == 'ipo':
            logps = [each / count.clamp_min(1) for each, count in zip(logps, (chosen, rejected) * 2, strict=True)]
    vars(trainer).setdefault('running', RewardMean())
    vars(trainer).setdefault('args', SimpleNamespace(discopop_tau=DISCOPOP_TAU))
    return dpo_loss(trainer, *logps, trainer.loss_type, outputs)
