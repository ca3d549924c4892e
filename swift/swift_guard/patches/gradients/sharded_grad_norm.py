from collections.abc import Callable
from typing import Any

from swift_guard.patching import Patch, Versions

PATCH = Patch(
    'sharded-grad-norm',
    fault="Under tensor parallelism the gradient norm counts only the first rank's part of the embedding and the "
    'output layer, so clipping is too weak.',
    retire_when='megatron-core 0.18 is the oldest supported.',
    versions=Versions('megatron-core', '0.16', '0.18'),
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:wrap_model')
def mark_sharded_weights(original: Callable[..., Any], args: Any, models: Any, *others: Any, **kwargs: Any) -> Any:
    """Megatron marks them as it initialises them, which ms-swift skips."""
    from megatron.core import tensor_parallel as layers

    split_dims = {layers.VocabParallelEmbedding: 0, layers.ColumnParallelLinear: 0, layers.RowParallelLinear: 1}
    for module in (module for model in models for module in model.modules()):
        for kind, dim in split_dims.items():
            weight = module.weight if isinstance(module, kind) else None
            if weight is not None and not hasattr(weight, 'tensor_model_parallel'):
                vars(weight).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)
    return original(args, models, *others, **kwargs)
