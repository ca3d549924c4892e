from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch, Versions

PATCH = Patch(
    'fp32-optimizer-shards',
    fault="In fp32 the distributed optimizer's shards are tracked by autograd, so offload and resume both crash.",
    retire_when='megatron-core detaches its fp32 shards, as it does its half-precision ones.',
    versions=Versions('megatron-core', '0.16', '0.20'),
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._build_model_and_main_param_groups')
def detach_shards(
    original: Callable[..., Any], cls: type, gbuf_ranges: Any, param_gbuf_map: Any, opt_group_ranges: Any, config: Any
) -> Any:
    groups = original(cls, gbuf_ranges, param_gbuf_map, opt_group_ranges, config)
    _, _, _, fp32_shards_by_group, _ = groups
    for shards, group_range in zip(fp32_shards_by_group, opt_group_ranges, strict=True):
        detached = {id(shard): _detached(shard) for shard in shards}
        for tensors in (shards, group_range['orig_group']['params']):
            tensors[:] = [detached.get(id(tensor), tensor) for tensor in tensors]
    return groups


def _detached(shard: Any) -> Any:
    result = shard.detach()
    vars(result).update(vars(shard))  # Megatron's tensor-parallel marks
    return result
