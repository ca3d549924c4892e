"""Reduce a job's ranks, batch sizes and sample length to what a laptop can run.

Each `with_*` function returns the changed job, and a description of each change for the report.
"""

import dataclasses
import math

from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import CP, EP, ETP, PARALLEL_SIZES, PP, TP, VPP, Job

MAX_DEFAULT_RANKS = 32  # without --max-ranks
HOST_BYTES_PER_RANK = 400 << 20  # 400 MiB of free memory is set aside for each forked rank
_SAMPLES_PER_PACK = 4


def ranks_that_fit() -> int:
    """Return how many ranks a rehearsal may use on this machine by default."""
    import psutil

    ranks = psutil.virtual_memory().available // HOST_BYTES_PER_RANK
    return max(1, min(MAX_DEFAULT_RANKS, ranks))


def with_fewer_ranks(job: Job, max_ranks: int) -> tuple[Job, list[str]]:
    """Reduce the job to at most `max_ranks` ranks, and to the smallest batches that still exercise its layout.

    Data parallelism is reduced first. The other parallel sizes are reduced only if one replica has too many ranks.
    """
    small = job
    if job.world_size > max_ranks:
        small = with_smaller_replica(job, max_ranks)
        replica_ranks = min_ranks(small)
        world_size = max_ranks // replica_ranks * replica_ranks
        ranks_per_node = math.gcd(world_size, job.ranks_per_node)
        small = dataclasses.replace(small, nodes=world_size // ranks_per_node, ranks_per_node=ranks_per_node)

    changes = []
    if small.data_parallel_size != job.data_parallel_size:
        changes.append(f'DP from {job.data_parallel_size} to {small.data_parallel_size}')
    for short_name, flag in PARALLEL_SIZES.items():
        if small[flag] != job[flag]:
            changes.append(f'{short_name} from {job[flag]} to {small[flag]}')

    batch_sizes = _small_batch_sizes(job, small.data_parallel_size)
    for flag, size in batch_sizes.items():
        if size != job[flag]:
            changes.append(f'--{flag} from {job[flag]} to {size}')
    return small.changed(**batch_sizes), changes


def min_ranks(job: Job) -> int:
    """Return the fewest ranks that can run the job's layout, both for the dense layers and for the experts."""
    return math.lcm(job[TP] * job[PP] * job[CP], job[EP] * job[ETP] * job[PP])


def with_smaller_replica(job: Job, max_ranks: int) -> Job:
    """Reduce the largest of TP, CP, EP and ETP until the layout needs at most `max_ranks` ranks.

    Each size is replaced by one of its divisors, because a divisor of a valid size is valid too. PP stays as it is,
    because other flags depend on the number of stages.
    """
    while min_ranks(job) > max_ranks:
        experts_need_more_ranks = job[EP] * job[ETP] > job[TP] * job[CP]
        candidates = (EP, ETP) if experts_need_more_ranks else (CP, TP)
        flag = max(candidates, key=job.__getitem__)
        size = job[flag]
        if size == 1:
            raise NotChecked(
                f'The job has {job[PP]} pipeline stages and needs a rank for each, but the limit is {max_ranks}. '
                f'Pass --max-ranks {job[PP]}.'
            )
        largest_divisor = max(divisor for divisor in range(1, size) if size % divisor == 0)
        job = job.changed(**{flag: largest_divisor})
    return job


def _small_batch_sizes(job: Job, data_parallel_size: int) -> dict[str, int]:
    """Return the values of --micro_batch_size and --global_batch_size for the small job."""
    # Two micro-batches accumulate gradients, and one micro-batch per stage fills the pipeline.
    enough_micro_batches = max(2, job[PP])
    if job[VPP]:
        enough_micro_batches = max(enough_micro_batches, job['microbatch_group_size_per_vp_stage'] or 0)
    micro_batches = min(job.micro_batches, enough_micro_batches)

    micro_batch_size = min(2, job['micro_batch_size'])  # two samples are enough to exercise padding and packing
    return {
        'micro_batch_size': micro_batch_size,
        'global_batch_size': micro_batches * micro_batch_size * data_parallel_size,
    }


def with_shorter_samples(job: Job, current_max_length: int, max_tokens: int) -> tuple[Job, list[str]]:
    """Make the job truncate its samples to `max_tokens`."""
    if current_max_length <= max_tokens:
        return job, []

    # Cutting on the left keeps the response, which is at the end.
    truncation_strategy = 'split' if job['truncation_strategy'] == 'split' else 'left'
    packing_length = _SAMPLES_PER_PACK * max_tokens if job['packing'] else None
    shorter = job.changed(max_length=max_tokens, packing_length=packing_length, truncation_strategy=truncation_strategy)
    return shorter, [f'samples truncated to {max_tokens} tokens']
