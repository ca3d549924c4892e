"""Let the ranks that share a layer's collectives agree on what to recompute.

A recomputed layer repeats its collectives. If only some of their ranks recomputed it, the job would hang. The ranks
agree over gloo, with tensors on the host, so no rank waits for its device.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from swift_guard.upstream import Arguments, Config, ProcessGroup, dist, later_flag, mpu, torch


def partners(args: Arguments, config: Config) -> list[int]:
    """Return the ranks with which this rank communicates in a layer's forward pass, and this rank."""
    groups = [mpu.get_tensor_and_context_parallel_group()]
    if config.num_moe_experts:
        groups.append(mpu.get_expert_tensor_and_model_parallel_group())
    if later_flag(args, 'use_megatron_fsdp'):  # FSDP gathers a layer's weights whenever the layer runs
        groups.append(mpu.get_data_parallel_group(with_context_parallel=True))
    ranks = set()
    for group in groups:
        ranks.update(dist.get_process_group_ranks(group))
    return sorted(ranks)


def connected_groups(partners_by_rank: Sequence[Sequence[int]]) -> list[list[int]]:
    """Divide the ranks into the smallest groups in which each rank is together with all of its partners."""
    groups = []
    assigned: set[int] = set()
    for first_rank in range(len(partners_by_rank)):
        if first_rank in assigned:
            continue
        members = {first_rank}
        pending = [first_rank]
        while pending:
            new_members = set(partners_by_rank[pending.pop()]) - members
            members |= new_members
            pending.extend(new_members)
        assigned |= members
        groups.append(sorted(members))
    return groups


class Peers:
    """The ranks that must decide as this rank does. All of them must make the same calls, in the same order."""

    def __init__(self, partners_by_rank: Sequence[Sequence[int]], timeout_seconds: float) -> None:
        """Create the process groups. Every rank of the job must call this."""
        self._group: ProcessGroup | None = None
        for ranks in connected_groups(partners_by_rank):
            if len(ranks) == 1:
                continue
            group: Any = dist.new_group(ranks, timeout=timedelta(seconds=timeout_seconds), backend='gloo')
            if dist.get_rank() in ranks:
                self._group = group

    def least(self, value: int) -> int:
        """Return the smallest of the peers' values."""
        if self._group is None:
            return value
        on_host = torch.tensor([value], device='cpu')
        dist.all_reduce(on_host, dist.ReduceOp.MIN, group=self._group)
        return int(on_host)

    def most(self, value: int) -> int:
        """Return the largest of the peers' values."""
        return -self.least(-value)
