"""fsdp-lone-shard: accumulate gradients correctly under Megatron-FSDP when only one rank holds a weight.

Upstream: with sharded gradients, each micro-batch writes its gradient into a temporary bucket. The bucket is reduced
over the ranks, and added to a buffer that holds the step's sum. If the group has only one rank, `DataParallelBuffer` is
created as "not distributed", and hands out that buffer itself as the bucket.

Problem: a micro-batch's gradient and the running sum then share their memory, so the result is not the sum over the
micro-batches. The first loss is right, but the gradients are wrong, and there is no warning. This affects every weight
with DP 1, and the experts when expert parallelism spans all ranks.

Fix: create the gradient buffer as "distributed" for one rank too, so that each micro-batch gets a separate bucket.
Warn about the strategies that do not shard gradients, because this fix does not cover them.
"""

from typing import Any

from swift_guard.audit.facts import JobFacts
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult
from swift_guard.training import trained_parts
from swift_guard.upstream import Config, Original

_BUFFER = 'megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:DataParallelBuffer'
_SHARDING_GRADIENTS = ('optim_grads', 'optim_grads_params')  # values of --data_parallel_sharding_strategy

PATCH = Patch(
    group='results',
    fault='Under `--use_megatron_fsdp`, weights that only one rank holds get wrong gradients, because each micro-batch '
    'writes into the buffer that holds the sum. This affects every weight with DP 1, and the experts when EP spans all '
    'ranks.',
    retire_when="Megatron-FSDP keeps a micro-batch's gradient apart from the sum in a group of one rank.",
    changes_numbers='Under FSDP, the gradients of weights that only one rank holds.',
    versions=Versions('megatron-core', '0.16', '0.20'),
    fault_in={_BUFFER: '__init__'},
)


@PATCH.wraps(f'{_BUFFER}.__init__')
def create_gradient_buffer_as_distributed(
    original: Original[None], self: object, ddp_config: Config, params: object, is_data_distributed: bool, **kwargs: Any
) -> None:
    """Create the main gradient buffer as upstream would in a group of several ranks."""
    # Upstream uses this class for weights too. Only these arguments show which buffer is being created.
    is_main_gradient_buffer = 'gradient_scaling_factor' in kwargs and 'item_index_map' not in kwargs
    strategy = ddp_config.data_parallel_sharding_strategy
    shards_gradients = strategy in _SHARDING_GRADIENTS

    if not shards_gradients and is_rank_zero():
        warn_once(
            f'Megatron-FSDP can compute wrong gradients with --data_parallel_sharding_strategy {strategy} and several '
            'micro-batches per step. Remove --data_parallel_sharding_strategy to use its default, or remove '
            '--use_megatron_fsdp.'
        )
    if is_main_gradient_buffer and shards_gradients:
        is_data_distributed = True
    original(self, ddp_config, params, is_data_distributed, **kwargs)


def _micro_batches(job: JobFacts) -> int:
    return job['global_batch_size'] // (job['micro_batch_size'] * job.dp)


def _find_lone_weights(job: JobFacts) -> str | None:
    """Say which trained weights only one rank holds, in a job that shards its gradients with FSDP."""
    if not job['use_megatron_fsdp'] or job.is_export:
        return None
    if job['data_parallel_sharding_strategy'] not in _SHARDING_GRADIENTS:
        return None
    if job.dp * job.cp == 1:
        return 'With FSDP, DP 1 and CP 1, only one rank holds each weight.'
    if job.ep * job.etp == job.tp * job.cp * job.dp and trained_parts.trains_experts(job):
        return f'With FSDP, EP {job.ep} and ETP {job.etp} on {job.ranks} ranks, only one rank holds each expert.'
    return None


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--use_megatron_fsdp` with several micro-batches per step, and with DP 1 or an EP that spans all ranks',
        consequence='The weights that only one rank holds get wrong gradients, which are not the sum over the '
        'micro-batches.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's gradients under FSDP",
    )
)
def lone_shard_not_accumulated(job: JobFacts) -> str | None:
    lone_weights = _find_lone_weights(job)
    if lone_weights is None or _micro_batches(job) <= 1:
        return None
    return f'{lone_weights} A step has {_micro_batches(job)} micro-batches.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--use_megatron_fsdp` with one micro-batch per step, and with DP 1 or an EP that spans all ranks',
        consequence='The weights that only one rank holds get twice their gradient, so clipping is too strong.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's gradients under FSDP",
    )
)
def lone_shard_doubled(job: JobFacts) -> str | None:
    lone_weights = _find_lone_weights(job)
    if lone_weights is None or _micro_batches(job) > 1:
        return None
    return f'{lone_weights} A step has one micro-batch.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--use_megatron_fsdp` with several micro-batches per step, and `--data_parallel_sharding_strategy optim` '
        'or `no_shard`',
        consequence='The gradients are not the sum over the micro-batches.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='Train again without `--data_parallel_sharding_strategy`, or without `--use_megatron_fsdp`.',
        corrects=None,
    )
)
def unsharded_gradients_overwritten(job: JobFacts) -> str | Possibly | None:
    strategy = job['data_parallel_sharding_strategy']
    if not job['use_megatron_fsdp'] or job.is_export or strategy not in ('optim', 'no_shard'):
        return None
    if _micro_batches(job) <= 1:
        return None
    evidence = f'The job uses FSDP with the strategy {strategy}, and a step has {_micro_batches(job)} micro-batches.'
    # FSDP has the fused kernels overwrite the gradient, and these strategies keep no separate sum.
    if job['gradient_accumulation_fusion']:
        return evidence
    return Possibly(f'{evidence} The fault is known only with --gradient_accumulation_fusion, which is off here.')
