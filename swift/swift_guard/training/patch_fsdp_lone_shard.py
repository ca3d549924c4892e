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

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Config, Original

_BUFFER = 'megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:DataParallelBuffer'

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
    shards_gradients = strategy in ('optim_grads', 'optim_grads_params')

    if not shards_gradients and is_rank_zero():
        warn_once(
            f'Megatron-FSDP can compute wrong gradients with --data_parallel_sharding_strategy {strategy} and several '
            'micro-batches per step. Remove --data_parallel_sharding_strategy to use its default, or remove '
            '--use_megatron_fsdp.'
        )
    if is_main_gradient_buffer and shards_gradients:
        is_data_distributed = True
    original(self, ddp_config, params, is_data_distributed, **kwargs)
