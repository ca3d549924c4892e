"""fp32-model-access: let the trainers of ms-swift before 4.6 find the model in fp32 and under FSDP.

Upstream: each trainer's `forward_step`, and `_get_param_groups`, reach the model as `model.module.module`. That assumes
exactly two wrappers: the data-parallel wrapper, and inside it the half-precision wrapper.

Problem: in fp32 there is no half-precision wrapper, and FSDP adds a wrapper of its own. The job crashes with an error
such as "has no attribute 'module'".

Fix: pass these functions a view of the model, in which `.module.module` is always the innermost model.
"""

from swift_guard.patching import Overlay, Patch, Versions
from swift_guard.upstream import TRAINER, Model, Original, T, Trainer

PATCH = Patch(
    group='crashes',
    fault='In fp32, and with FSDP, the trainers crash with "has no attribute", because they expect the model to have '
    'exactly two wrappers.',
    retire_when='ms-swift 4.6.0 is the oldest supported release.',
    contract={
        'get_attr_wrapped_model': "Upstream's `forward_step` passes this function a view of the model. A plugin's "
        '`forward_step` gets the model itself.'
    },
    versions=Versions('ms-swift', '4.0', '4.6'),
)


def _view_with_two_wrappers(model: Model) -> object:
    """Return a view that behaves like `model`, except that its `.module.module` is the innermost model."""
    # Megatron's unwrap_model would stop at FSDP's inner wrapper, and at another patch's view.
    innermost = model.module
    while hasattr(innermost, 'module'):
        innermost = innermost.module
    return Overlay(model, module=Overlay(model.module, module=innermost))


@PATCH.wraps(
    'swift.megatron.trainers.trainer:MegatronTrainer.forward_step',
    'swift.megatron.trainers.dpo_trainer:MegatronDPOTrainer.forward_step',
    'swift.megatron.trainers.kto_trainer:MegatronKTOTrainer.forward_step',
    'swift.megatron.trainers.reward_trainer:MegatronRewardTrainer.forward_step',
    'swift.megatron.trainers.embedding_trainer:MegatronEmbeddingTrainer.forward_step',
    'swift.megatron.trainers.reranker_trainer:MegatronRerankerTrainer.forward_step',
)
def forward_step_with_view(original: Original[T], self: Trainer, data_iterator: object, model: Model) -> T:
    return original(self, data_iterator, _view_with_two_wrappers(model))


@PATCH.wraps(f'{TRAINER}._get_param_groups')
def get_param_groups_with_views(
    original: Original[T], self: Trainer, model_chunks: list[Model], *args: object, **kwargs: object
) -> T:
    views = [_view_with_two_wrappers(chunk) for chunk in model_chunks]
    return original(self, views, *args, **kwargs)
