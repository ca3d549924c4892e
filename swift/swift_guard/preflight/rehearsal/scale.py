"""Bring a job's ranks, batches and sequences down to what a laptop can run."""

import dataclasses
import math

from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import CP, EP, ETP, PP, SIZES, TP, VPP, Job

MAX_RANKS, BYTES_A_RANK = 32, 400 << 20


def ranks_that_fit() -> int:
    import psutil

    return max(1, min(MAX_RANKS, psutil.virtual_memory().available // BYTES_A_RANK))


def _one_replica(job: Job) -> int:
    return math.lcm(job[TP] * job[PP] * job[CP], job[EP] * job[ETP] * job[PP])


def _with_smaller_groups(job: Job, limit: int) -> Job:
    """A divisor of a legal size is legal too. The stages stay, as other flags count them."""
    while _one_replica(job) > limit:
        dense_is_larger = job[TP] * job[CP] >= job[EP] * job[ETP]
        if job[name := max((CP, TP) if dense_is_larger else (EP, ETP), key=job.__getitem__)] == 1:
            raise NotChecked(f'{job[PP]} pipeline stages need as many ranks. Pass --max-ranks {job[PP]}.')
        job = job.changed(**{name: max(size for size in range(1, job[name]) if job[name] % size == 0)})
    return job


def with_fewer_ranks(job: Job, limit: int) -> tuple[Job, list[str]]:
    small = job
    if job.world_size > limit:
        small = _with_smaller_groups(job, limit)
        ranks = limit // _one_replica(small) * _one_replica(small)
        per_node = math.gcd(ranks, job.ranks_per_node)
        small = dataclasses.replace(small, nodes=ranks // per_node, ranks_per_node=per_node)
    before, after = ({**{s: j[name] for s, name in SIZES.items()}, 'DP': j.data_parallel_size} for j in (job, small))
    changes = [f'{name} {before[name]} to {after[name]}' for name in ('DP', *SIZES) if before[name] != after[name]]
    # Enough micro-batches to accumulate gradients and to fill the pipeline.
    enough = max(2, job[PP], job['microbatch_group_size_per_vp_stage'] or 0 if job[VPP] else 0)
    micro = min(2, job['micro_batch_size'])  # two samples are enough to be padded or packed together
    batches = {'micro_batch_size': micro, 'global_batch_size': min(job.micro_batches, enough) * micro * after['DP']}
    changes += [f'--{name} {job[name]} to {size}' for name, size in batches.items() if size != job[name]]
    return small.changed(**batches), changes


def with_shorter_samples(job: Job, length: int, tokens: int) -> tuple[Job, list[str]]:
    if length <= tokens:
        return job, []
    cutting = 'split' if job['truncation_strategy'] == 'split' else 'left'  # the answer is at the end
    packs = 4 * tokens if job['packing'] else None
    shorter = job.changed(max_length=tokens, packing_length=packs, truncation_strategy=cutting)
    return shorter, [f'samples cut to {tokens} tokens']
