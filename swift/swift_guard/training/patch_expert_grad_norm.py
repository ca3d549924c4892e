"""expert-grad-norm: count the experts of every tensor-parallel rank in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks, in which each parameter must appear once. Megatron's
`param_is_not_tensor_parallel_duplicate` assumes that a parameter without the attribute `tensor_model_parallel` is the
same on all tensor-parallel ranks, and counts it on the first one only.

Problem: with expert or expert-tensor parallelism, those ranks hold different experts, or different slices of them. But
Transformer Engine from 2.13 on and MindSpeed do not set the attribute on the experts' weights, and no backend sets it
on their biases. The other ranks' experts are left out, so the norm is too low and clipping is too weak.

Fix: set the attribute on those parameters before the optimizer is built.
"""

from swift_guard.patching import Patch, Versions, events
from swift_guard.training import expert_parameters

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's experts, so clipping is too weak. "
    'Transformer Engine from 2.13 on and MindSpeed do not mark their weights as split, and no backend marks their '
    'biases.',
    retire_when='megatron-core 0.19 is the oldest supported release.',
    changes_numbers='The gradient norm of a MoE model under tensor parallelism, and therefore clipping.',
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.tensor_parallel.layers': 'param_is_not_tensor_parallel_duplicate'},
)


@PATCH.acts(events.BUILD.before)
def mark_experts_as_split(build: events.Build) -> None:
    """Mark the expert parameters that differ between tensor-parallel ranks, unless they are marked already."""
    experts_are_sliced = build.models[0].config.expert_tensor_parallel_size > 1
    for parameter in expert_parameters.of_routed_experts(build.models):
        if experts_are_sliced or not expert_parameters.is_reduced_as_dense(parameter):
            vars(parameter).setdefault('tensor_model_parallel', True)
