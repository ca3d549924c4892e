"""fp32-optimizer-shards: detach the distributed optimizer's shards of fp32 weights from autograd.

Upstream: `DistributedOptimizer._build_model_and_main_param_groups` gives each rank a slice of every weight to update.
It detaches the slices of half-precision weights, but not the slices of fp32 weights.

Problem: autograd tracks such a slice as a view of the weight. In an fp32 job, CPU offload then crashes with "can't
optimize a non-leaf Tensor", and a resume crashes with an error about an in-place operation.

Fix: replace each fp32 slice with a detached one, which shares the same memory.
"""

from typing import Any

from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Config, Json, Original, Tensor

PATCH = Patch(
    group='crashes',
    fault="In fp32 the distributed optimizer's shards are tracked by autograd, so offload and resume both crash.",
    retire_when='megatron-core detaches its fp32 shards, as it does its half-precision shards.',
    versions=Versions('megatron-core', '0.15', '0.20'),
)


@PATCH.wraps('megatron.core.optimizer.distrib_optimizer:DistributedOptimizer._build_model_and_main_param_groups')
def detach_fp32_shards(
    original: Original[Any],
    cls: type,
    gbuf_ranges: object,
    param_gbuf_map: object,
    opt_group_ranges: list[Json],
    config: Config,
) -> Any:
    """Replace each fp32 shard in both lists that hold it: upstream's result, and the optimizer's parameter group."""
    groups = original(cls, gbuf_ranges, param_gbuf_map, opt_group_ranges, config)
    _, _, _, fp32_shards_by_group, _ = groups
    for shards, group_range in zip(fp32_shards_by_group, opt_group_ranges, strict=True):
        detached_by_id = {id(shard): _detach(shard) for shard in shards}
        for tensors in (shards, group_range['orig_group']['params']):
            tensors[:] = [detached_by_id.get(id(tensor), tensor) for tensor in tensors]
    return groups


def _detach(shard: Tensor) -> Tensor:
    """Return the shard detached, with the attributes that Megatron has set on it, such as `tensor_model_parallel`."""
    detached = shard.detach()
    vars(detached).update(vars(shard))
    return detached
