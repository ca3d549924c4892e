from typing import Any

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Config, Json, Original, Tensor

PATCH = Patch(
    group='crashes',
    fault="In fp32 the distributed optimizer's shards are tracked by autograd, so offload and resume both crash.",
    retire_when='megatron-core detaches its fp32 shards, as it does its half-precision ones.',
    versions=Versions('megatron-core', '0.15', '0.20'),
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._build_model_and_main_param_groups')
def detach_shards(
    original: Original[Any],
    cls: type,
    gbuf_ranges: object,
    param_gbuf_map: object,
    opt_group_ranges: list[Json],
    config: Config,
) -> Any:
    groups = original(cls, gbuf_ranges, param_gbuf_map, opt_group_ranges, config)
    _, _, _, fp32_shards_by_group, _ = groups
    for shards, group_range in zip(fp32_shards_by_group, opt_group_ranges, strict=True):
        detached = {id(shard): _detached(shard) for shard in shards}
        for tensors in (shards, group_range['orig_group']['params']):
            tensors[:] = [detached.get(id(tensor), tensor) for tensor in tensors]
    return groups


def _detached(shard: Tensor) -> Tensor:
    result = shard.detach()
    vars(result).update(vars(shard))  # Megatron's tensor-parallel marks
    return result
