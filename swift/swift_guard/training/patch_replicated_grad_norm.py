"""replicated-grad-norm: count a matrix that every tensor-parallel rank holds only once in the gradient norm.

Upstream: the squared gradient norm is a sum over all ranks. Megatron counts a parameter on every tensor-parallel rank
if it has the attribute `tensor_model_parallel`, and otherwise on the first rank only. Transformer Engine sets that
attribute on the weight of every linear layer, and `TELinear.__init__` keeps it on a layer that is not split.

Problem: a replicated matrix, such as one of LoRA's two matrices or a classifier's head, adds its squared norm TP times.
The norm is too high, so clipping is too strong. The gradients themselves are right.

Fix: clear the attribute on those weights before the optimizer is built.
"""

from swift_guard.patching import Patch, Versions, events

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts a replicated matrix, such as one of LoRA's two matrices "
    "or a classifier's head, once per rank. So clipping is too strong.",
    retire_when='megatron-core 0.17 is the oldest supported release.',
    changes_numbers='The gradient norm under tensor parallelism, and therefore clipping.',
    versions=Versions('megatron-core', '0.15', '0.17'),
    fault_in={'megatron.core.extensions.transformer_engine:TELinear': '__init__'},
    needs={
        'megatron.core.extensions.transformer_engine': 'TELinear',
        'mcore_bridge.model.gpt_model': 'OutputLayerLinear',
    },
)


@PATCH.acts(events.BUILD.before)
def mark_weights_as_replicated(build: events.Build) -> None:
    """Clear `tensor_model_parallel` on the weight of each linear layer that is not split."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear
    from megatron.core.extensions.transformer_engine import TELinear

    for model in build.models:
        for name, module in model.named_modules():
            # Compare the exact type, because the row- and column-parallel layers are subclasses of TELinear.
            # OutputLayerLinear is a classifier's head.
            if type(module) not in (TELinear, OutputLayerLinear):
                continue
            is_expert = '.experts.' in name  # Experts are distributed over the ranks in their own way.
            if module.parallel_mode in (None, 'duplicated') and not is_expert:
                module.weight.tensor_model_parallel = False
