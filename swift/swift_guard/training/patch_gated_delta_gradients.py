from collections.abc import Iterator

from swift_guard.patching import MCORE_BRIDGE, Patch, events
from swift_guard.upstream import Model

_MODULE = 'mcore_bridge.model.modules.gated_delta_net'
PATCH = Patch(
    group='results',
    fault="Under tensor parallelism, Qwen3.5's linear attention gets wrong gradients: with sequence parallelism its "
    "input norm's and LoRA's are multiplied by the TP size, and without it the output norm's misses most heads.",
    retire_when='mcore-bridge marks these parameters by how it runs their layers.',
    changes_numbers="The gradients of Qwen3.5's linear attention under tensor parallelism.",
    versions=MCORE_BRIDGE,
    fault_in={f'{_MODULE}:GatedDeltaNet': 'forward'},
    needs={_MODULE: 'GatedDeltaNet _force_sequence_parallel_off?'},
)


@PATCH.acts(events.BUILD.during)
def mark_as_run(build: events.Build) -> Iterator[None]:
    from mcore_bridge.model.modules import gated_delta_net

    # mcore-bridge 1.8 has fixed the half of the fault that occurs with sequence parallelism.
    bridge_unmarks_projections = hasattr(gated_delta_net, '_force_sequence_parallel_off')
    modules = (module for model in build.models for module in model.modules())
    layers = [each for each in modules if isinstance(each, gated_delta_net.GatedDeltaNet) and each.tp_size > 1]
    for layer in layers:
        if layer.config.sequence_parallel and not bridge_unmarks_projections:
            _leave_projections_unsummed(layer)
    unsummed = [layer for layer in layers if not layer.config.sequence_parallel and not _is_summed(layer.out_norm)]
    for layer in unsummed:
        _scale_output_norm(layer)
    yield
    # Only now: Megatron-FSDP replaces the parameters, and does not copy this mark.
    for layer in unsummed:
        for parameter in layer.out_norm.parameters():
            parameter.average_gradients_across_tp_domain = True


def _is_summed(norm: Model) -> bool:
    """megatron-core 0.21 has fixed the other half of the fault, with a mark of its own."""
    return any(getattr(parameter, 'sum_gradients_across_tp_domain', False) for parameter in norm.parameters())


def _leave_projections_unsummed(layer: Model) -> None:
    """The layer gathers the whole sequence first, so each rank already has these gradients in full."""
    for name, parameter in layer.named_parameters():
        if name.startswith(('in_proj', 'out_proj')):
            parameter.sequence_parallel = False


def _scale_output_norm(layer: Model) -> None:
    """All heads share it. Without sequence parallelism Megatron offers only a mean over the ranks."""
    for parameter in layer.out_norm.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient * layer.tp_size)
