"""gated-delta-gradients: sum each gradient of Qwen3.5's linear attention exactly once over the tensor-parallel ranks.

Upstream: Megatron sums a replicated parameter's gradient over the tensor-parallel ranks if the job uses sequence
parallelism and the parameter has the attribute `sequence_parallel`. That is right where each rank has seen only a part
of the sequence. mcore-bridge's `GatedDeltaNet.forward` breaks this rule in two ways.

Problem: (1) With sequence parallelism, the layer gathers the full sequence and runs its projections without sequence
parallelism. Each rank then has the full gradient g of the input norm and of LoRA's replicated matrices, and the sum
turns g into TP * g. (2) All heads share the output norm, and each rank runs only some heads, so the true gradient is
the sum over the ranks. Without sequence parallelism nothing sums it, and each rank's copy misses the other heads.

Fix: (1) Clear `sequence_parallel` on the projections. (2) Without sequence parallelism, Megatron offers only a mean
over the ranks. So multiply the output norm's gradient by TP and ask for the mean, which gives the sum.
"""

from collections.abc import Iterator

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import MCORE_BRIDGE, Patch, Possibly, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import trained_parts
from swift_guard.upstream import Model

_MODULE = 'mcore_bridge.model.modules.gated_delta_net'

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism, Qwen3.5's linear attention gets wrong gradients. With sequence parallelism, the "
    "gradients of its input norm and of LoRA are multiplied by the TP size. Without it, the output norm's gradient "
    "misses the other ranks' heads.",
    retire_when='mcore-bridge marks these parameters according to how it runs their layers.',
    changes_numbers="The gradients of Qwen3.5's linear attention under tensor parallelism.",
    versions=MCORE_BRIDGE,
    fault_in={f'{_MODULE}:GatedDeltaNet': 'forward'},
    needs={_MODULE: 'GatedDeltaNet _force_sequence_parallel_off?'},
)


@PATCH.acts(events.BUILD.during)
def correct_gradient_reductions(build: events.Build) -> Iterator[None]:
    """Make each linear-attention layer's gradients be summed exactly once over the tensor-parallel ranks.

    The projections and the output norm each need a fix. A fix is skipped if the installed release already has it.
    """
    from mcore_bridge.model.modules import gated_delta_net

    # mcore-bridge 1.8 has fixed case (1), with this function.
    bridge_fixes_projections = hasattr(gated_delta_net, '_force_sequence_parallel_off')

    layers_with_scaled_norm = []
    for layer in _tensor_parallel_layers(build.models, gated_delta_net.GatedDeltaNet):
        if layer.config.sequence_parallel:
            if not bridge_fixes_projections:
                _do_not_sum_projections(layer)
        elif not _is_summed_by_megatron(layer.out_norm):
            _multiply_norm_gradient_by_tp_size(layer)
            layers_with_scaled_norm.append(layer)

    yield  # Upstream wraps the models.

    # Set this attribute only now, because Megatron-FSDP replaces the parameters and does not copy it.
    for layer in layers_with_scaled_norm:
        for parameter in layer.out_norm.parameters():
            parameter.average_gradients_across_tp_domain = True


def _tensor_parallel_layers(models: list[Model], layer_class: type[Model]) -> list[Model]:
    """Return the layers of this class that are split over several ranks."""
    layers = []
    for model in models:
        for module in model.modules():
            if isinstance(module, layer_class) and module.tp_size > 1:
                layers.append(module)
    return layers


def _is_summed_by_megatron(norm: Model) -> bool:
    """Return whether Megatron itself sums this norm's gradient over the tensor-parallel ranks, as 0.21 does."""
    return any(getattr(parameter, 'sum_gradients_across_tp_domain', False) for parameter in norm.parameters())


def _do_not_sum_projections(layer: Model) -> None:
    """Keep Megatron from summing the projections' gradients. The input norm is a part of `in_proj`."""
    for name, parameter in layer.named_parameters():
        if name.startswith(('in_proj', 'out_proj')):
            parameter.sequence_parallel = False


def _multiply_norm_gradient_by_tp_size(layer: Model) -> None:
    for parameter in layer.out_norm.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient * layer.tp_size)


_FAMILIES = {'minicpmv4_6', 'qwen3_5', 'qwen3_5_emb', 'qwen3_5_moe', 'qwen3_next', 'qwen4_exp'}
_PROJECTIONS = (
    'self_attention.in_proj',
    'self_attention.in_proj_qkvz',
    'self_attention.in_proj_ba',
    'self_attention.out_proj',
)
# With USE_MCORE_GDN=0, upstream runs transformers' layer on every rank. No file records that variable.
_UNLESS_TURNED_OFF = 'This does not apply if USE_MCORE_GDN was 0.'


def _splits_linear_attention(job: JobFacts) -> bool:
    return job.tp > 1 and (job.model.type in _FAMILIES or job.model.family in _FAMILIES)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='Qwen3.5 or Qwen3-Next with TP and `--sequence_parallel`',
        consequence='In linear attention, the gradients of the input norm and of LoRA are multiplied by the TP size.',
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the gradients of this job's linear attention",
        releases=Versions('mcore-bridge', '1.6.2', '1.8'),  # earlier releases do not gather the sequence
    )
)
def projections_summed_twice(job: JobFacts) -> str | None:
    if not job.has_sequence_parallel or not _splits_linear_attention(job):
        return None
    # With a decoupled projection, the input norm is outside the layer, and sees only this rank's tokens.
    is_decoupled = job['linear_decoupled_in_proj'] or job.model.family == 'qwen4_exp'
    if trained_parts.trains_lora(job, trained_parts.in_layers(job, *_PROJECTIONS)):
        trained = 'LoRA on linear attention'
    elif not is_decoupled and trained_parts.trains_weights(job, trained_parts.in_layers(job, 'self_attention.in_proj')):
        trained = 'the input norms of linear attention'
    else:
        return None
    return f'The job trains {trained}, with TP {job.tp} and sequence parallelism. {_UNLESS_TURNED_OFF}'


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='Full training of Qwen3.5 with TP, without `--sequence_parallel`',
        consequence="In linear attention, the output norm's gradient misses the heads on the other ranks.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the gradients of this job's linear attention",
        releases=Versions('megatron-core', '0.16', '0.21'),  # earlier releases do not have the layer
    )
)
def output_norm_not_summed(job: JobFacts) -> str | Possibly | None:
    if job.has_sequence_parallel or not _splits_linear_attention(job):
        return None
    if not trained_parts.trains_weights(job, trained_parts.in_layers(job, 'self_attention.out_norm')):
        return None
    evidence = f'The job trains the output norms of linear attention, with TP {job.tp} and no sequence parallelism.'
    if not job.releases.within(Versions('ms-swift', '4.1')):
        return Possibly(f'{evidence} In ms-swift 4.0, this applies only if SWIFT_USE_MCORE_GDN was 1.')
    return f'{evidence} {_UNLESS_TURNED_OFF}'
