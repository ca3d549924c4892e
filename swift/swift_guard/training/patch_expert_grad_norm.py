from swift_guard.patching import Patch, Versions, events
from swift_guard.training import experts

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's experts, so clipping is too weak. "
    'Transformer Engine from 2.13 on and MindSpeed do not mark their weights as split, and none marks the biases.',
    retire_when='megatron-core 0.19 is the oldest supported.',
    changes_numbers='The gradient norm, and so clipping, of a MoE model under tensor parallelism.',
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.tensor_parallel.layers': 'param_is_not_tensor_parallel_duplicate'},
)


@PATCH.acts(events.BUILD.before)
def mark_experts(build: events.Build) -> None:
    """Megatron takes a parameter without the mark for a copy of the first rank's."""
    sliced = build.models[0].config.expert_tensor_parallel_size > 1
    for parameter in (parameter for model in build.models for parameter in experts.routed(model)):
        if sliced or not experts.is_reduced_as_dense(parameter):
            vars(parameter).setdefault('tensor_model_parallel', True)
