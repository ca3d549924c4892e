"""sharded-grad-norm: count every rank's part of the embedding and the output layer in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks. Megatron counts a parameter on every tensor-parallel rank
if it has the attribute `tensor_model_parallel`, and otherwise on the first rank only. Megatron's own layers, such as
`VocabParallelEmbedding`, set that attribute while they initialise their weights. ms-swift skips the initialisation.

Problem: each rank holds other rows of the embedding and the output layer, but only the first rank's rows are counted.
The norm is too low, so clipping is too weak. The gradients themselves are right.

Fix: set the missing attributes before the optimizer is built.
"""

from swift_guard.patching import Patch, Versions, events

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's part of the embedding and the "
    'output layer, so clipping is too weak.',
    retire_when='megatron-core 0.18 is the oldest supported release.',
    changes_numbers='The gradient norm under tensor parallelism, and therefore clipping.',
    versions=Versions('megatron-core', '0.15', '0.18'),
    fault_in={'megatron.core.tensor_parallel.layers:VocabParallelEmbedding': '__init__'},
    needs={'megatron.core.tensor_parallel': 'VocabParallelEmbedding ColumnParallelLinear RowParallelLinear'},
)


@PATCH.acts(events.BUILD.before)
def mark_weights_as_split(build: events.Build) -> None:
    """Set the attributes that Megatron's tensor-parallel layers would have set during initialisation."""
    from megatron.core import tensor_parallel

    # Each layer class -> the dimension along which its weight is split.
    split_dims = {
        tensor_parallel.VocabParallelEmbedding: 0,
        tensor_parallel.ColumnParallelLinear: 0,
        tensor_parallel.RowParallelLinear: 1,
    }
    for model in build.models:
        for module in model.modules():
            for layer_class, dim in split_dims.items():
                if not isinstance(module, layer_class):
                    continue
                weight = module.weight  # None in an output layer that shares the embedding's weight.
                if weight is not None and not hasattr(weight, 'tensor_model_parallel'):
                    vars(weight).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)
