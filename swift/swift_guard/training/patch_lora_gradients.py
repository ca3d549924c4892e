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

from swift_guard.patching import MCORE_BRIDGE, Patch, events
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
