from swift_guard.patching import Overlay, Patch, Versions
from swift_guard.upstream import TRAINER, Model, Original, T, Trainer

PATCH = Patch(
    group='crashes',
    fault='In fp32, and with FSDP, the trainers crash with "has no attribute", as they expect exactly two wrappers.',
    retire_when='ms-swift 4.6.0 is the oldest supported.',
    contract={
        'get_attr_wrapped_model': "Upstream's `forward_step` passes it a view of the model. A plugin's `forward_step`"
        ' gets the model itself.'
    },
    versions=Versions('ms-swift', '4.0', '4.6'),
)
_TRAINERS = {
    '': '',
    'dpo_': 'DPO',
    'kto_': 'KTO',
    'reward_': 'Reward',
    'embedding_': 'Embedding',
    'reranker_': 'Reranker',
}


def _as_if_wrapped(model: Model) -> object:
    # Megatron's unwrap_model would stop at FSDP's inner wrapper, and at another patch's view.
    inner = model.module
    while hasattr(inner, 'module'):
        inner = inner.module
    return Overlay(model, module=Overlay(model.module, module=inner))


@PATCH.wraps(*(f'swift.megatron.trainers.{a}trainer:Megatron{b}Trainer.forward_step' for a, b in _TRAINERS.items()))
def pass_a_view(original: Original[T], self: Trainer, data_iterator: object, model: Model) -> T:
    return original(self, data_iterator, _as_if_wrapped(model))


@PATCH.wraps(f'{TRAINER}._get_param_groups')
def pass_views(original: Original[T], self: Trainer, model_chunks: list[Model], *args: object, **kwargs: object) -> T:
    return original(self, [_as_if_wrapped(chunk) for chunk in model_chunks], *args, **kwargs)
