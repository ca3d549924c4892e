"""lora-gradients: sum the gradient of LoRA on a layer that every tensor-parallel rank holds in full.

Upstream: some layers are not split over the tensor-parallel ranks, such as the two down projections of multi-head
latent attention (MLA) and a router. With sequence parallelism each rank runs such a layer on its own tokens, and
Megatron sums the gradients of the parameters that have the attribute `sequence_parallel`. In
`LoraParallelLinear.update_layer`, mcore-bridge often takes such a layer for a column-parallel one.

Problem: LoRA's B matrix then lacks the attribute. Each rank's copy learns from that rank's tokens alone, the copies
drift apart, and only the first rank's copy is exported. The gradient norm also counts B once per rank. With an old
MindSpeed, both of a router's LoRA matrices lack the attribute.

Fix: before the optimizer is built, mark both matrices as replicated, and have them summed if the layer's own weight
is. The layers stay as upstream has built them, so the format of a checkpoint does not change.
"""

from swift_guard.audit.facts import JobFacts
from swift_guard.patching import MCORE_BRIDGE, Patch, Remedy, Severity, Topic, Versions, WrongResult, events
from swift_guard.training import model_traits, trained_parts
from swift_guard.upstream import Model

_MODULE = 'mcore_bridge.tuners.lora'

# These modules gather the sequence before they run their linear layers. Each rank then has the complete gradient, and
# a sum would multiply it by the TP size.
_GATHER_THE_SEQUENCE = ('DSAIndexer', 'Qwen4ExpTextPLELayer')

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism, LoRA's B matrices on the down projections of multi-head latent attention "
    "(DeepSeek-V3, Kimi-K2, GLM-4.7-Flash) learn from one rank's tokens only. The saved adapter is not the model that "
    'was trained.',
    retire_when='mcore-bridge recognises a replicated layer with every supported megatron-core.',
    changes_numbers='The gradients of LoRA on replicated layers under tensor parallelism, and the gradient norm.',
    versions=MCORE_BRIDGE,
    fault_in={f'{_MODULE}:LoraParallelLinear': 'update_layer'},
    needs={
        _MODULE: 'LoraParallelLinear',
        f'{_MODULE}:LoraParallelLinear': 'is_expert tp_size',
        'megatron.core.extensions.transformer_engine': 'TELinear',
        'megatron.core.transformer.moe.router': 'TopKRouter',
    },
)


@PATCH.acts(events.BUILD.before)
def mark_lora_on_replicated_layers(build: events.Build) -> None:
    """Give LoRA's matrices on each replicated layer the attributes that the gradient sum and the norm go by."""
    from mcore_bridge.tuners.lora import LoraParallelLinear

    for model in build.models:
        on_full_sequence = _modules_on_the_full_sequence(model)
        for layer in model.modules():
            if not isinstance(layer, LoraParallelLinear) or not _is_replicated(layer):
                continue
            base_is_summed = getattr(layer.get_base_layer().weight, 'sequence_parallel', False)
            for parameter in (*layer.lora_A.parameters(), *layer.lora_B.parameters()):
                parameter.tensor_model_parallel = False
                if base_is_summed and layer not in on_full_sequence:
                    parameter.sequence_parallel = True


def _is_replicated(layer: Model) -> bool:
    """Return whether several tensor-parallel ranks each hold all of this LoRA layer."""
    from megatron.core.extensions.transformer_engine import TELinear
    from megatron.core.transformer.moe.router import TopKRouter

    if layer.is_expert or layer.tp_size == 1:
        return False
    base = layer.get_base_layer()
    if isinstance(base, TopKRouter):
        return True
    # Compare the exact type. The split layers are subclasses of TELinear, and --moe_shared_expert_overlap clears their
    # `parallel_mode` too.
    if type(base) is not TELinear or base.parallel_mode not in (None, 'duplicated'):
        return False
    return all(matrix.weight.shape[0] == base.weight.shape[0] for matrix in layer.lora_B.values())


def _modules_on_the_full_sequence(model: Model) -> set[Model]:
    """Return every module within one that gathers the sequence."""
    found = set()
    for module in model.modules():
        if type(module).__name__ in _GATHER_THE_SEQUENCE:
            found.update(module.modules())
    return found


_DOWN_PROJECTIONS = ('self_attention.linear_kv_down_proj', 'self_attention.linear_q_down_proj')


def _mistakes_replicated_layers(job: JobFacts) -> bool:
    """Return whether the job's releases take a replicated linear layer for a column-parallel one."""
    # mcore-bridge 1.6.5 recognises such a layer by attributes that only MindSpeed and megatron-core 0.17 leave on it.
    if job.releases.within(Versions('mcore-bridge', below='1.6.5')):
        return True
    return job.releases.within(Versions('megatron-core', below='0.17')) and not model_traits.runs_on_mindspeed(job)


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='LoRA with TP on a model with multi-head latent attention (DeepSeek-V3, Kimi-K2, GLM-4.7-Flash), before '
        'mcore-bridge 1.6.5, or before megatron-core 0.17 on a GPU',
        consequence="LoRA's B matrices on the two down projections learn from one rank's tokens. Only the first rank's "
        'copy is exported, so the adapter is not the model that was trained.',
        severity=Severity.SERIOUS,
        remedy=Remedy.TRAIN_AGAIN,
        advice='A checkpoint can be resumed, but its ranks keep their different copies of the B matrices. To continue '
        'from one consistent model, start a new run with `--adapters` on the exported adapter.',
        corrects="the gradients of this job's LoRA on latent attention",
    )
)
def latent_attention_lora_not_summed(job: JobFacts) -> str | None:
    if job.tp == 1 or not job.is_lora or not model_traits.has_latent_attention(job):
        return None
    if not trained_parts.trains_lora(job, trained_parts.in_layers(job, *_DOWN_PROJECTIONS)):
        return None
    if not _mistakes_replicated_layers(job):
        return None
    return f'The job trains LoRA on the down projections of latent attention, with TP {job.tp}.'


@PATCH.detects(
    WrongResult(
        topic=Topic.LAYOUTS,
        when='`--target_modules all-router` with TP, on an NPU',
        consequence="The router's LoRA learns from one rank's tokens.",
        severity=Severity.MODERATE,
        remedy=Remedy.TRAIN_AGAIN,
        corrects="the gradients of this job's LoRA on the routers",
        releases=Versions('mindspeed', below='0.15'),
    )
)
def router_lora_not_summed(job: JobFacts) -> str | None:
    if job.tp == 1 or not job.is_lora or not job.model.is_moe:
        return None
    if not trained_parts.trains_lora(job, trained_parts.routers(job)):
        return None
    is_on_a_gpu = job.releases.of('transformer-engine').version and not job.releases.of('mindspeed').version
    # Earlier releases of mcore-bridge build the same LoRA on every device.
    if is_on_a_gpu or not job.releases.within(Versions('mcore-bridge', '1.2')):
        return None
    return f'The job trains LoRA on the routers, with TP {job.tp}. This applies only on an NPU.'
