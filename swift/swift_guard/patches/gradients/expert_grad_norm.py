from swift_guard.parallel import experts
from swift_guard.patching import Patch, Versions
from swift_guard.upstream import Arguments, Model, Original, T

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts only the first rank's experts, so clipping is too weak. "
    'Transformer Engine from 2.13 on and MindSpeed do not mark their weights as split, and none marks the biases.',
    retire_when='megatron-core 0.19 is the oldest supported.',
    changes_numbers='The gradient norm, and so clipping, of a MoE model under tensor parallelism.',
    versions=Versions('megatron-core', '0.15', '0.19'),
    fault_in={'megatron.core.tensor_parallel.layers': 'param_is_not_tensor_parallel_duplicate'},
)


@PATCH.wraps('swift.megatron.utils.megatron_lm_utils:wrap_model')
def mark_experts(original: Original[T], args: Arguments, models: list[Model], *others: object, **kwargs: object) -> T:
    """Megatron takes a parameter without the mark for a copy of the first rank's."""
    sliced = models[0].config.expert_tensor_parallel_size > 1
    for parameter in (parameter for model in models for parameter in experts.routed(model)):
        if sliced or not experts.is_reduced_as_dense(parameter):
            vars(parameter).setdefault('tensor_model_parallel', True)
    return original(args, models, *others, **kwargs)
