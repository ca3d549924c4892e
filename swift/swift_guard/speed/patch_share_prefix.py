"""share-prefix: compute a prefix only once if several sequences of a micro-batch begin with it.

Upstream: a padding-free micro-batch holds each sequence in full, and `TransformerBlock.forward` runs on all of them.

Problem: a DPO pair holds its prompt twice, and SFT samples often begin with the same system prompt or list of tools.
The copies have the same activations, so the work on all but one of them is wasted.

Fix: with SWIFT_GUARD_SHARE_PREFIX=1, the decoder keeps only the distinct tokens on entry, and restores the copies on
exit. The pipeline, MTP and the trainer therefore see what they see without the patch. Inside the decoder, the copies
are restored for the kernels that mix tokens, and for a router that counts tokens, so those get upstream's call. The
head leaves out the copies in the same way, and returns a loss for each of them.

The layers of a job are changed one by one, and only when the job has passed the checks. That also reaches MindSpeed's
layers, which replace Megatron's classes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from swift_guard import settings
from swift_guard.cluster.barrier import first_of_all_ranks
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.common import prefixes, run_state, shareable_layers
from swift_guard.common.speed_options import say_no_effect
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patching import Patch, swapped
from swift_guard.speed.share_prefix import admission, layout, self_check
from swift_guard.speed.share_prefix.layout import DistinctParams
from swift_guard.upstream import (
    TRAINER,
    Batch,
    Model,
    Original,
    T,
    Tensor,
    Trainer,
    mcore,
    mcore_bridge,
    np,
    swift,
    torch,
)

PATCH = Patch(
    group='speed',
    fault="A DPO pair's prompt goes through the model twice. So does any other prefix that samples have in common.",
    retire_when='Megatron computes the common prefixes of a micro-batch once.',
    contract={
        'TransformerLayer.forward': 'A layer gets only the distinct tokens of a micro-batch. The patch stays off if a '
        'plugin hooks or wraps a layer, the embedding, the head or the step.'
    },
    stops_job="A plugin replaces a layer's attention during training, so that it would miss the shared prefixes.",
    changes_numbers='The rounding of the activations and the gradients changes.',
    setting=(settings.SHARE_PREFIX, '1'),
    swaps={
        'mcore_bridge.model.modules.gated_delta_net': 'causal_conv1d chunk_gated_delta_rule',
        'megatron.core.tensor_parallel': 'checkpoint',
        'megatron.core.transformer.moe.moe_layer': 'te_checkpoint',
        'megatron.core.transformer.moe.router:TopKRouter': 'routing',
        'megatron.core.transformer.transformer_block:TransformerBlock': 'input_tensor forward',
        'torch.nn:Module': '_modules',
    },
    needs={'mcore_bridge.model:GPTModel': '_get_rotary_pos_emb _postprocess', 'swift.megatron.utils': 'get_padding_to'},
)

# The decoder's arguments that sharing handles. Without media, Qwen3-VL's features only pass a zero gradient on.
_HANDLED_ARGUMENTS = ('hidden_states', 'rotary_pos_emb', 'packed_seq_params', 'deepstack_visual_embeds')
# The convolution's and the delta rule's keyword arguments that have an entry for each token.
_PER_TOKEN_ARGUMENTS = ('x', 'q', 'k', 'v', 'g', 'beta')


# Part 1: before the first step, decide whether the job shares prefixes.


@PATCH.wraps(f'{TRAINER}._prepare_data_iterator')
def start_sharing(original: Original[T], self: Trainer, *args: object, **kwargs: object) -> T:
    """Check the job, and change its layers if it passes.

    At this point the callbacks have added their hooks, and a forward pass starts no gathering of parameters.
    """
    state = run_state.of(self)
    if not state.sharing_is_decided:  # upstream creates one iterator per virtual stage
        state.sharing_is_decided = True
        reason = first_of_all_ranks(admission.obstacle_on_this_rank(self)) or _change_and_check_layers(self)
        state.shares_prefixes = reason is None
        if reason:
            say_no_effect(settings.SHARE_PREFIX, reason, instead='Training goes on with every copy of a prefix.')
        elif is_rank_zero():
            logger.info('Common prefixes are computed once. The layers gave the same results on a test batch.')
    return original(self, *args, **kwargs)


def _token_multiple(trainer: Trainer) -> int:
    """Return the number by which a micro-batch's tokens must be divisible, such as for sequence parallelism or FP8."""
    return swift.megatron.utils.get_padding_to(trainer.args) or 1


def _change_and_check_layers(trainer: Trainer) -> str | None:
    """Make the layers share prefixes. If that changes their results, restore them and return the reason."""
    with ExitStack() as undo:
        for model in admission.language_models(admission.all_chunks(trainer)):
            _change_layers(model, undo)

        reasons = []
        for model in admission.language_models(trainer.unwrapped_models):
            try:
                reasons.append(self_check.find_difference(trainer, model, _token_multiple(trainer), _run_one_layer))
            except Exception as error:  # the ranks of a stage run the same code on the same batch, and so fail together
                reasons.append(f'a test batch failed with {type(error).__name__}: {error}'.rstrip('.'))
        reason = first_of_all_ranks(next(filter(None, reasons), None))
        if not reason:
            undo.pop_all()
    return reason


def _run_one_layer(decoder: Model, layer: Model, hidden_states: Tensor, **arguments: object) -> Tensor:
    """Run the decoder as if it had only this layer, on any pipeline stage."""
    with swapped(decoder, _modules={**decoder._modules, 'layers': [layer]}, input_tensor=hidden_states):
        return decoder(hidden_states=hidden_states, **arguments)


def _change_layers(model: Model, undo: ExitStack) -> None:
    _wrap(model, '_postprocess', _run_head, undo)
    _wrap(model.decoder, 'forward', _run_decoder, undo)
    for layer in model.decoder.layers:
        _wrap(layer, 'forward', _run_layer, undo)
        if shareable_layers.has_linear_attention(layer):
            _wrap(layer.self_attention, 'forward', _run_linear_attention, undo)
        else:
            _wrap(layer.self_attention.core_attention, 'forward', _attend, undo)


def _wrap(module: Model, name: str, wrapper: Callable[..., object], undo: ExitStack) -> None:
    """Route a method of this one module through `wrapper(method, module, ...)`."""
    method = vars(module).get(name)
    if method:
        undo.callback(setattr, module, name, method)
    else:
        undo.callback(delattr, module, name)
        method = partial(_call_method_of_class, module, name)
    setattr(module, name, partial(wrapper, method, module))


def _call_method_of_class(module: Model, name: str, /, *args: object, **kwargs: object) -> object:
    """Call the method that the module's class has now, which a library may have wrapped since the job began."""
    return getattr(type(module), name)(module, *args, **kwargs)


# Part 2: find each micro-batch's repeated tokens, while the batch is on the host.


@cache
def _say_once(message: str) -> None:
    if is_rank_zero():
        logger.info(message)


@PATCH.wraps(f'{TRAINER}._prepare_batch')
def find_repeated_tokens(
    original: Original[Batch], self: Trainer, data: Batch, *args: object, **named: object
) -> Batch:
    if not run_state.of(self).shares_prefixes:
        return original(self, data, *args, **named)
    media_key = prefixes.find_media(data)
    if media_key:
        _say_once(f'Micro-batches with `{media_key}` share no prefixes, as equal tokens may stand for different media.')
    sequences = prefixes.sequences_of(data)
    host_labels = data.get('labels')  # upstream replaces this entry
    batch = original(self, data, *args, **named)

    multiple = _token_multiple(self)
    token_map = prefixes.map_tokens(sequences, multiple)
    if token_map is None:
        return batch
    layout.attach(batch['packed_seq_params'].cu_seqlens_q, token_map, self.config)

    # Only the last pipeline stage has labels. Chunked cross-entropy leaves out the prompts by itself.
    labels = batch.get('labels')
    if labels is None or host_labels is None or run_state.notes_of(labels).supervised:
        return batch
    if prefixes.head_is_shareable(self.config):
        head_map = prefixes.map_tokens(prefixes.with_next_labels(sequences, host_labels), multiple)
        if head_map is not None:
            layout.attach(labels, head_map, self.config)
    return batch


# Part 3: run the decoder and the head on the distinct tokens.


def _can_share(arguments: dict[str, Any], packed_tokens: int) -> bool:
    """Return whether each of the decoder's arguments is known, so that none can keep an entry per packed token."""
    if any(value is not None for name, value in arguments.items() if name not in _HANDLED_ARGUMENTS):
        return False
    rotary = arguments.get('rotary_pos_emb')
    return rotary is None or (torch.is_tensor(rotary) and len(rotary) == packed_tokens)


def _run_decoder(forward: Original[Tensor], decoder: Model, *args: object, **kwargs: Any) -> Tensor:
    packed = kwargs.get('packed_seq_params')
    selector = run_state.notes_of(getattr(packed, 'cu_seqlens_q', None)).selector
    if selector is None:
        return forward(*args, **kwargs)
    if args or not _can_share(kwargs, selector.token_map.packed_tokens):
        _say_once('Some micro-batches share no prefixes, because the model gives its layers further inputs for them.')
        return forward(*args, **kwargs)

    kwargs['packed_seq_params'] = DistinctParams(packed, selector)
    if kwargs.get('rotary_pos_emb') is not None:
        kwargs['rotary_pos_emb'] = selector.to_distinct(kwargs['rotary_pos_emb'])
    if decoder.pre_process:
        kwargs['hidden_states'] = selector.shard_to_distinct(kwargs['hidden_states'])
        return selector.shard_to_packed(forward(**kwargs))
    # A later pipeline stage reads its input from this attribute.
    with swapped(decoder, input_tensor=selector.shard_to_distinct(decoder.input_tensor)):
        return selector.shard_to_packed(forward(**kwargs))


def _run_head(postprocess: Original[Tensor], model: Model, *args: object, **kwargs: Any) -> Tensor:
    """Compute the logits and the loss once for the copies of a token that also have the same label."""
    selector = run_state.notes_of(kwargs.get('labels')).selector
    if selector is None or args:
        return postprocess(*args, **kwargs)
    kwargs['hidden_states'] = selector.shard_to_distinct(kwargs['hidden_states'])
    kwargs['labels'] = selector.to_distinct(kwargs['labels'], dim=1)
    return selector.to_packed(postprocess(**kwargs), dim=1)


def _run_layer(forward: Original[T], layer: Model, *args: object, **kwargs: Any) -> T:
    """Run a layer, and make sure that each of its kernels that mix tokens has got the complete sequences."""
    distinct = kwargs.get('packed_seq_params')
    if not isinstance(distinct, DistinctParams):
        return forward(*args, **kwargs)

    calls_before = distinct.mixer_calls
    output = _with_router_on_packed_tokens(forward, layer, distinct, *args, **kwargs)
    expected_calls = 2 if shareable_layers.has_linear_attention(layer) else 1
    if distinct.mixer_calls - calls_before != expected_calls:
        raise SwiftGuardError(
            f'Layer {layer.layer_number} has not called its usual attention kernels, so it cannot share prefixes. '
            f'Set {settings.SHARE_PREFIX.name}=0.'
        )
    return output


# Part 4: restore the copies for the code that needs all packed tokens.


def _attend(
    forward: Original[Tensor], kernel: Model, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: Any
) -> Tensor:
    distinct = kwargs.get('packed_seq_params')
    if not isinstance(distinct, DistinctParams):
        return forward(query, key, value, *args, **kwargs)
    distinct.mixer_calls += 1
    kwargs['packed_seq_params'] = distinct.original
    inputs = [distinct.selector.to_packed(tensor) for tensor in (query, key, value)]
    output = forward(*inputs, *args, **kwargs)
    return distinct.selector.to_distinct(output)


def _run_linear_attention(forward: Original[T], attention: Model, *args: object, **kwargs: Any) -> T:
    distinct = kwargs.get('packed_seq_params')
    if not isinstance(distinct, DistinctParams):
        return forward(*args, **kwargs)
    module = mcore_bridge.model.modules.gated_delta_net
    convolution = partial(_call_with_packed_tokens, module.causal_conv1d, distinct)
    delta_rule = partial(_call_with_packed_tokens, module.chunk_gated_delta_rule, distinct)
    with swapped(module, causal_conv1d=convolution, chunk_gated_delta_rule=delta_rule):
        return forward(*args, **kwargs)


def _call_with_packed_tokens(
    kernel: Original[tuple[Tensor, object]], distinct: DistinctParams, *tensors: Tensor, **kwargs: Any
) -> tuple[Tensor, object]:
    """Call one of fla's kernels, whose inputs and output have the tokens in their second dimension."""
    distinct.mixer_calls += 1
    for name in _PER_TOKEN_ARGUMENTS:
        if name in kwargs:
            kwargs[name] = distinct.selector.to_packed(kwargs[name], dim=1)
    kwargs['cu_seqlens'] = distinct.original.cu_seqlens_q
    output, final_state = kernel(*(distinct.selector.to_packed(tensor, dim=1) for tensor in tensors), **kwargs)
    return distinct.selector.to_distinct(output, dim=1), final_state


def _counting_routers(layer: Model) -> list[Model]:
    """Return the layer's router if it keeps statistics for an auxiliary loss or a bias. PEFT may have made a copy."""
    config = layer.config
    counts = np.any(config.moe_aux_loss_coeff) or config.moe_z_loss_coeff or config.moe_router_enable_expert_bias
    if not counts or not hasattr(layer.mlp, 'router'):
        return []
    router_class = mcore.transformer.moe.router.TopKRouter
    return [module for module in layer.mlp.router.modules() if isinstance(module, router_class)]


def _with_router_on_packed_tokens(
    function: Original[T], layer: Model, distinct: DistinctParams, /, *args: object, **kwargs: object
) -> T:
    """Call `function`, during which the layer's router counts every copy of a token, as it does without sharing."""
    routers = _counting_routers(layer)
    if not routers:
        return function(*args, **kwargs)

    def for_recomputation(checkpoint: Original[object], part: Original[object], *inputs: object) -> object:
        return checkpoint(partial(_with_router_on_packed_tokens, part, layer, distinct), *inputs)

    with ExitStack() as stack:
        for router in routers:
            routing = partial(_route_packed_tokens, partial(type(router).routing, router), distinct)
            stack.enter_context(swapped(router, routing=routing))
        # With `--recompute_modules moe`, the backward pass runs the router again, and not through the layer.
        if layer.mlp.moe_layer_recompute:
            parallel = mcore.tensor_parallel
            moe_layer = mcore.transformer.moe.moe_layer
            stack.enter_context(swapped(parallel, checkpoint=partial(for_recomputation, parallel.checkpoint)))
            stack.enter_context(swapped(moe_layer, te_checkpoint=partial(for_recomputation, moe_layer.te_checkpoint)))
        return function(*args, **kwargs)


def _route_packed_tokens(
    routing: Original[tuple[Tensor, Tensor]], distinct: DistinctParams, logits: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor]:
    """Choose the experts for all packed tokens, and return the choices of the distinct tokens."""
    if not torch.is_grad_enabled():  # a router keeps no statistics then
        return routing(logits, *args, **kwargs)
    probabilities, chosen = routing(distinct.selector.shard_to_packed(logits), *args, **kwargs)
    # Both results travel in one tensor, which saves a collective under sequence parallelism.
    both = distinct.selector.shard_to_distinct(torch.stack([probabilities, chosen.to(probabilities.dtype)], dim=1))
    return both[:, 0].contiguous(), both[:, 1].to(chosen.dtype)
