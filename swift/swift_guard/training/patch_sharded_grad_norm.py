"""sharded-grad-norm: count every rank's part of the embedding and the output layer in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks. Megatron counts a parameter on every tensor-parallel rank
if it has the attribute `tensor_model_parallel`, and otherwise on the first rank only. Megatron's own layers, such as
`VocabParallelEmbedding`, set that attribute while they initialise their weights. ms-swift skips the initialisation.

Problem: each rank holds other rows of the embedding and the output layer, but only the first rank's rows are counted.
The norm is too low, so clipping is too weak. The gradients themselves are right.

Fix: set the missing attributes before the optimizer is built.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import clipping, model_traits, trained_parts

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


def _find_cause(job: JobFacts) -> str | None:
    # The attributes are set if the weights are initialised. Under FSDP, ms-swift sets them itself.
    if job.tp == 1 or job['perform_initialization'] or job['use_megatron_fsdp']:
        return None
    if trained_parts.trains_weights(job, trained_parts.embedding(job)):
        return f'The job trains the embedding with TP {job.tp}.'

    # A classifier's head is not split, an embedding model has no head, and a tied head is the frozen embedding.
    if job['task_type'] in ('seq_cls', 'embedding') or model_traits.config_value(job, 'tie_word_embeddings'):
        return None
    if trained_parts.trains_weights(job, trained_parts.output_layer(job)):
        return f'The job trains the output layer with TP {job.tp}.'
    return None


_WRONG_NORM = clipping.WrongNorm('sharded-grad-norm', _find_cause, is_too_low=True)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='Full training with TP, or LoRA with TP and the embedding or the output layer in `--modules_to_save`',
        consequence="The gradient norm counts only the first rank's part of the embedding and the output layer, so "
        'clipping is too weak.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="this job's gradient norm and clipping",
    )
)
def embedding_undercounted_in_clipping(job: JobFacts) -> str | None:
    return _WRONG_NORM.in_clipping(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='A trained embedding or output layer under TP, and `--clip_grad 0` or norms far below that threshold',
        consequence='The logged gradient norm is too low. The weights are not affected.',
        severity=Severity.MINOR,
        remedy=Remedy.NOTHING,
        corrects="this job's logged gradient norm",
    )
)
def embedding_undercounted_in_log(job: JobFacts) -> str | None:
    return _WRONG_NORM.only_in_log(job)
