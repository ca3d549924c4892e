"""Decide whether a job may share prefixes, from its flags, its layers and its plugins."""

from swift_guard.common import prefixes, shareable_layers
from swift_guard.patching import user_code
from swift_guard.upstream import Model, Trainer, mcore_bridge

# The methods through which the tokens of a micro-batch pass, on a model or on any of its layers.
_MODULE_METHODS = (
    'forward',
    '_preprocess',
    '_postprocess',
    '_forward_output_layer',
    'compute_language_model_loss',
    '_layer_forward',
    '_checkpointed_forward',
    '_forward_attention',
    '_forward_mlp',
    'get_query_key_value_tensors',
    'gating',
    'routing',
)


def language_models(chunks: list[Model]) -> list[Model]:
    """Return the language model of each chunk of a pipeline stage. A chunk may be wrapped, or have a vision tower."""
    found = []
    for chunk in chunks:
        found += [module for module in chunk.modules() if isinstance(module, mcore_bridge.model.GPTModel)]
    return found


def all_chunks(trainer: Trainer) -> list[Model]:
    """Return this rank's chunks of the trained model, and those of the reference model if there is one."""
    return [*trainer.unwrapped_models, *(getattr(trainer, 'ref_models', None) or [])]


def _find_plugin(trainer: Trainer) -> str | None:
    """Return the file of a user's code that may see the decoder's tokens, or make equal tokens differ."""
    modules = all_chunks(trainer)
    for model in language_models(all_chunks(trainer)):
        modules += [model, *model.decoder.modules()]
        if model.pre_process:
            modules += model.embedding.modules()
        if model.post_process and model.output_layer is not None:
            modules += model.output_layer.modules()
    for module in modules:
        file = user_code.in_hooks(module) or user_code.in_methods(module, _MODULE_METHODS)
        if file:
            return file
    # A callback can add a hook at any later step.
    for attribute in ('register_forward_hook', 'register_forward_pre_hook', 'register_full_backward_hook'):
        file = user_code.in_callbacks(trainer.args.callbacks, mentioning=attribute)
        if file:
            return file
    return user_code.in_step(trainer)


def obstacle_on_this_rank(trainer: Trainer) -> str | None:
    """Return why this rank cannot share prefixes, or None. Other ranks have other layers, and may answer otherwise."""
    reason = prefixes.obstacle_in_flags(trainer.args, trainer.config)
    if reason:
        return reason
    models = language_models(all_chunks(trainer))
    if len(models) != len(all_chunks(trainer)):
        return 'the model is not built from ordinary transformer layers'
    for model in models:
        reason = shareable_layers.obstacle(model.decoder)
        if not reason and model.post_process and prefixes.head_is_shareable(model.config):
            reason = shareable_layers.obstacle(model.output_layer)
        if reason:
            return reason
    plugin = _find_plugin(trainer)
    if plugin:
        return f'the code in {plugin} may need every copy of a token'
    return None
