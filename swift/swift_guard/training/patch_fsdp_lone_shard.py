from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import warn_once
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Config, Original

_BUFFER = 'megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:DataParallelBuffer'
PATCH = Patch(
    group='results',
    fault='Under `--use_megatron_fsdp`, weights that only one rank holds get wrong gradients, as each micro-batch is '
    'added in the buffer that holds the sum. That is every weight with DP 1, and the experts when EP spans all ranks.',
    retire_when='Megatron-FSDP keeps the two apart in a group of one rank.',
    changes_numbers='Under FSDP, the gradients of weights that only one rank holds.',
    versions=Versions('megatron-core', '0.16', '0.20'),
    fault_in={_BUFFER: '__init__'},
)


@PATCH.wraps(f'{_BUFFER}.__init__')
def keep_the_sum_apart(
    original: Original[None], self: object, ddp_config: Config, params: object, is_data_distributed: bool, **rest: Any
) -> None:
    """As in a larger group, where each micro-batch has a bucket of its own."""
    holds_gradients = 'gradient_scaling_factor' in rest and 'item_index_map' not in rest
    strategy = ddp_config.data_parallel_sharding_strategy
    sharded = strategy in ('optim_grads', 'optim_grads_params')
    if not sharded and is_rank_zero():
        warn_once(
            f'Megatron-FSDP has given wrong gradients with --data_parallel_sharding_strategy {strategy} and several '
            'micro-batches a step. Leave that flag at its default, or leave --use_megatron_fsdp out.'
        )
    original(self, ddp_config, params, is_data_distributed or (holds_gradients and sharded), **rest)
