from swift_guard.patching import Patch, Versions, events

PATCH = Patch(
    group='results',
    fault="Under tensor parallelism the gradient norm counts replicated matrices, such as half of LoRA's or a "
    "classifier's head, once for each rank, so clipping is too strong.",
    retire_when='megatron-core 0.17 is the oldest supported.',
    changes_numbers='The gradient norm, and so clipping, under tensor parallelism.',
    versions=Versions('megatron-core', '0.15', '0.17'),
    fault_in={'megatron.core.extensions.transformer_engine:TELinear': '__init__'},
    needs={
        'megatron.core.extensions.transformer_engine': 'TELinear',
        'mcore_bridge.model.gpt_model': 'OutputLayerLinear',
    },
)


@PATCH.acts(events.BUILD.before)
def unmark_copies(build: events.Build) -> None:
    """Transformer Engine marks every linear layer's weight as sharded."""
    from mcore_bridge.model.gpt_model import OutputLayerLinear
    from megatron.core.extensions.transformer_engine import TELinear

    for model in build.models:
        for name, module in model.named_modules():
            # The row- and column-parallel layers are subclasses. Experts are spread in their own way.
            plain = type(module) in (TELinear, OutputLayerLinear)  # the second is a classifier's head
            if plain and module.parallel_mode in (None, 'duplicated') and '.experts.' not in name:
                module.weight.tensor_model_parallel = False
