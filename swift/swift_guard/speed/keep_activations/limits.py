"""Tell which jobs must recompute as they do without the setting.

Each reason completes the sentence "SWIFT_GUARD_KEEP_ACTIVATIONS has no effect: ...".
"""

from collections.abc import Sequence
from types import SimpleNamespace

from swift_guard.patching import user_code
from swift_guard.upstream import ROLLOUT_METHODS, Arguments, Config, Model, Trainer, mcore

# In these blocks, a layer passes nothing to later layers but its output. Other blocks, such as Gemma 4's, share tensors
# between layers, and the gradient through those tensors depends on which layers are recomputed.
_KNOWN_BLOCKS = ('TransformerBlock', 'Qwen3VLTransformerBlock')
_KNOWN_ATTENTION_VARIANTS = (None, 'gated_delta_net')  # sparse attention can share its selection between layers
_BLOCK_METHODS = ('forward', '_checkpointed_forward', '_layer_forward')
# The flags of these tasks do not limit the sequences in a sample.
_TASKS_WITH_NEGATIVES = ('embedding', 'reranker', 'generative_reranker')


def obstacle(args: Arguments | SimpleNamespace, config: Config) -> str | None:
    """Return why a job with these flags cannot keep activations, or None if it can."""
    if args.recompute_granularity != 'full':
        return 'the job does not use --recompute_granularity full'
    if not args.recompute_num_layers:
        return '--recompute_num_layers is 0, so the job recomputes no layer'
    if config.fp8 and config.fp8_recipe == 'delayed':
        return 'with --fp8_recipe delayed, a recomputation updates the scaling factors, so the results would change'
    if getattr(config, 'cuda_graph_impl', 'none') != 'none':
        return 'CUDA graphs need the same work in every micro-batch'
    if getattr(args, 'router_replay_mode', 'disabled') != 'disabled':
        return '--router_replay_mode expects every layer to be recomputed'
    if config.num_moe_experts and 'global_aux_loss' in config.moe_router_load_balancing_type:
        return 'global_aux_loss depends on the order in which the micro-batches are recomputed'
    if getattr(config, 'experimental_attention_variant', None) not in _KNOWN_ATTENTION_VARIANTS:
        return "this model's sparse attention is not supported"
    return None


def obstacle_to_auto(args: Arguments | SimpleNamespace) -> str | None:
    """Return why `auto` cannot know how much memory a job with these flags leaves free, or None if it can."""
    if args.rlhf_type in ROLLOUT_METHODS:
        return f'--rlhf_type {args.rlhf_type} needs the free memory to generate responses. Give a size, such as 10GiB'
    if args.pipeline_model_parallel_size > 1 and (args.task_type in _TASKS_WITH_NEGATIVES or not args.seq_length):
        return "the job's flags do not limit the tokens in a micro-batch. Give a size, such as 10GiB"
    return None


def model_obstacle(trainer: Trainer, blocks: Sequence[Model]) -> str | None:
    """Return why this rank's layers cannot keep their activations, or None if they can."""
    if len(blocks) != len(trainer.unwrapped_models):
        return "the model does not have exactly one of mcore-bridge's transformer blocks"
    plugin = _find_plugin(trainer, blocks)
    if plugin:
        return f'the code in {plugin} may rely on every layer being recomputed'
    for block in blocks:
        if type(block).__name__ not in _KNOWN_BLOCKS:
            return f'the layers of {type(block).__name__} may share tensors with each other'
        # Megatron counts a parameter's gradients. For a shared parameter, that count depends on the recomputation.
        parameters = [id(parameter) for layer in block.layers for parameter in layer.parameters()]
        if len(set(parameters)) < len(parameters):
            return 'several layers share a parameter'
    return None


def _find_plugin(trainer: Trainer, blocks: Sequence[Model]) -> str | None:
    """Return the file of a user's code that can tell whether a layer is recomputed."""
    files = [
        user_code.in_methods(trainer, ['forward_step']),  # it can add hooks for one micro-batch
        user_code.in_methods(mcore.tensor_parallel, ['checkpoint']),
    ]
    for block in blocks:
        files.append(user_code.in_methods(block, _BLOCK_METHODS))
        for layer in block.layers:
            files += [user_code.in_hooks(module) for module in layer.modules()]
            files += [user_code.in_methods(module, ['forward']) for module in (layer, *layer.children())]
    for file in files:
        if file:
            return file
    return None
