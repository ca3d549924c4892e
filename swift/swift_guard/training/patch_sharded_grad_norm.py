from swift_guard.patching import Patch, Versions, events

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's part of the embedding and the "
    'output layer, so clipping is too weak.',
    retire_when='megatron-core 0.18 is the oldest supported.',
    changes_numbers='The gradient norm, and so clipping, under tensor parallelism.',
    versions=Versions('megatron-core', '0.15', '0.18'),
    fault_in={'megatron.core.tensor_parallel.layers:VocabParallelEmbedding': '__init__'},
    needs={'megatron.core.tensor_parallel': 'VocabParallelEmbedding ColumnParallelLinear RowParallelLinear'},
)


@PATCH.acts(events.BUILD.before)
def mark_shards(build: events.Build) -> None:
    """Megatron marks them as it initialises them, which ms-swift skips."""
    from megatron.core import tensor_parallel as layers

    split_dims = {layers.VocabParallelEmbedding: 0, layers.ColumnParallelLinear: 0, layers.RowParallelLinear: 1}
    for module in (module for model in build.models for module in model.modules()):
        for kind, dim in split_dims.items():
            weight = module.weight if isinstance(module, kind) else None
            if weight is not None and not hasattr(weight, 'tensor_model_parallel'):
                vars(weight).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)
