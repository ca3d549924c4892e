"""Estimate the peak device memory of one rank. Start reading at `peak_bytes_by_part`.

Weights, gradients and optimizer state are counted exactly, by `inventory.py`. This file adds what cannot be counted on
the meta device: activations, logits and runtime overhead.

Activations are worked out from the tensors that each layer saves for its backward pass. Their unit is elements per
token: the number of values that one rank holds for each token of a micro-batch. Only `activation_bytes` multiplies them
by the tokens and by the size of an element. The formulas assume the kernels of Transformer Engine.

The overhead constants and the load of the busiest experts were fitted to the memory figures that the examples of
ms-swift state. `python -m scripts.compare_memory` repeats that comparison.
"""

import bisect
import dataclasses
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard import settings
from swift_guard.checkpoints import patch_background_saves
from swift_guard.preflight.planning.inventory import FP32_BYTES, Layer, Stage
from swift_guard.speed.balance import padding
from swift_guard.upstream import Config

GIB = 1 << 30

RUNTIME_BYTES = 9 * GIB // 2  # the device context, the workspaces of libraries and the buffers of collectives
BYTES_PER_EXPERT_PEER = GIB // 2  # more buffers, because all-to-all connects every pair of expert-parallel ranks
MAX_EXPERT_PEERS = 7  # further peers are not counted
ALLOCATOR_OVERHEAD = 0.15  # what the caching allocator holds in reserve, as a fraction of activations and logits

SAFE_FRACTION = 0.85  # of a device's memory. Real jobs have needed more than the estimate, so suggestions leave room
HOST_BYTES_PER_RANK = 4 * GIB  # the interpreter and its libraries


@dataclass(frozen=True)
class MemoryOptions:
    """The settings of swift-guard that change a job's memory."""

    lean_head: bool  # chunked cross-entropy
    precomputed_reference: bool
    keep_bytes: int = 0  # the size that SWIFT_GUARD_KEEP_ACTIVATIONS gives. `auto` takes only free memory, so it is 0

    def variables(self) -> list[str]:
        """Return the NAME=1 assignments that turn these options on."""
        enabled = {
            settings.LEAN_HEAD.name: self.lean_head,
            settings.PRECOMPUTE_REFERENCE.name: self.precomputed_reference,
        }
        return [f'{name}=1' for name, is_on in enabled.items() if is_on]

    def variables_beyond(self, current: 'MemoryOptions') -> list[str]:
        """Return the NAME=1 environment variables that these options need and that `current` lacks."""
        return [variable for variable in self.variables() if variable not in current.variables()]


def peak_bytes_by_part(stage: Stage, stage_index: int, options: MemoryOptions) -> dict[str, int]:
    """Return the peak memory of one rank of this stage, in bytes, split by what the memory is used for."""
    activations = activation_bytes(stage, stage_index)
    logits = logit_bytes(stage, options.lean_head and stage.can_use(settings.LEAN_HEAD))

    kept = 0.0
    if options.keep_bytes and stage.can_use(settings.KEEP_ACTIVATIONS):
        kept = min(options.keep_bytes, bytes_to_keep_all_layers(stage, stage_index))

    reference = stage.reference_bytes
    if options.precomputed_reference and stage.can_use(settings.PRECOMPUTE_REFERENCE):
        reference = 0

    expert_peers = 0
    if stage.config.num_moe_experts:
        expert_peers = min(stage.args.expert_model_parallel_size - 1, MAX_EXPERT_PEERS)
    allocator_overhead = ALLOCATOR_OVERHEAD * (activations + kept + logits)
    runtime = RUNTIME_BYTES + expert_peers * BYTES_PER_EXPERT_PEER + allocator_overhead

    return {
        'weights': stage.weight_bytes,
        'gradients': stage.gradient_bytes,
        'optimizer': stage.optimizer_bytes,
        'activations': int(activations),
        'kept': int(kept),
        'logits': int(logits),
        'reference': reference,
        'runtime': int(runtime),
    }


def peak_bytes(stages: list[Stage], options: MemoryOptions) -> int:
    """Return the peak memory of a rank on the stage that needs the most."""
    return max(sum(peak_bytes_by_part(stage, index, options).values()) for index, stage in enumerate(stages))


def spare_bytes(stage: Stage, stage_index: int, options: MemoryOptions, limit_bytes: int) -> int:
    """Return how many bytes of activations a rank of this stage can keep before its peak exceeds `limit_bytes`."""
    without_keeping = dataclasses.replace(options, keep_bytes=0)
    peak = sum(peak_bytes_by_part(stage, stage_index, without_keeping).values())
    return max(0, int((limit_bytes - peak) / (1 + ALLOCATOR_OVERHEAD)))


def with_sequence_length(stages: list[Stage], tokens: int) -> list[Stage]:
    """Return copies of the stages in which every sample has this many tokens."""
    args = SimpleNamespace(**vars(stages[0].args))
    args.seq_length = tokens
    return [dataclasses.replace(stage, args=args) for stage in stages]


def without_images(stages: list[Stage]) -> list[Stage]:
    """Return copies of the stages in which the vision tower saves no activations."""
    return [dataclasses.replace(stage, tower_elements=0) for stage in stages]


def longest_that_fits(stages: list[Stage], options: MemoryOptions, device_bytes: int) -> int:
    """Return the greatest sample length that fits in memory, in tokens: from 0 up to the job's own limit."""

    def peak_at(tokens: int) -> int:
        return peak_bytes(with_sequence_length(stages, tokens), options)

    # The lengths start at 1, so the number of lengths that fit is also the greatest of them.
    lengths = range(1, stages[0].args.seq_length + 1)
    return bisect.bisect_right(lengths, device_bytes, key=peak_at)


def host_bytes_per_node(stages: list[Stage], nodes: int, ranks_per_node: int) -> int:
    """Return the host memory of the node that needs the most."""
    ranks_per_stage = nodes * ranks_per_node // len(stages)
    bytes_by_rank = []
    for stage in stages:  # Megatron numbers the ranks stage by stage
        rank_bytes = HOST_BYTES_PER_RANK + stage.host_optimizer_bytes
        if stage.args.async_save:  # each rank holds its share of Megatron's format while that is written
            rank_bytes += int(stage.checkpoint_bytes - stage.safetensors_bytes)
        bytes_by_rank += [rank_bytes] * ranks_per_stage
    bytes_by_rank[0] += background_save_bytes(stages, nodes * ranks_per_node)

    first_ranks = range(0, nodes * ranks_per_node, ranks_per_node)
    return max(sum(bytes_by_rank[first : first + ranks_per_node]) for first in first_ranks)


def background_save_bytes(stages: list[Stage], world_size: int) -> int:
    """Return the host memory in which rank 0 holds safetensors during an async save."""
    if not stages[0].args.async_save or not patch_background_saves.PATCH.is_on():
        return 0
    saved_bytes = sum(stage.safetensors_bytes for stage in stages) * world_size / len(stages)
    return min(int(saved_bytes), settings.SAVE_MEMORY.get())


def tokens_per_micro_batch(args: SimpleNamespace) -> float:
    """Return the tokens of a micro-batch on one rank, with padding, if every sample has `args.seq_length` tokens."""
    sequences = args.micro_batch_size
    # A preference pair has two sequences. The length of a pack already counts both.
    if args.rlhf_type in ('dpo', 'rm') and not args.packing:
        sequences *= 2

    sequence_tokens = padding.rounded_up(args.seq_length, padding.sequence_multiple(args.context_parallel_size))
    if args.padding_free:
        tokens = padding.rounded_up(sequences * sequence_tokens, args.padding_to)
    else:
        tokens = sequences * padding.rounded_up(sequence_tokens, args.padding_to)
    return tokens / args.context_parallel_size


def logit_bytes(stage: Stage, lean_head: bool) -> float:
    """Return the memory that the output layer and the loss need, in bytes."""
    config = stage.config
    args = stage.args
    if 'head' not in stage.other_parts or args.task_type != 'causal_lm':
        return 0

    tokens = tokens_per_micro_batch(args)
    vocabulary = config.padded_vocab_size / args.tensor_model_parallel_size  # the entries on this rank
    head_count = 1 + (config.mtp_unroll_steps or 0)  # the main head and the MTP heads
    weight_gradient_bytes = 0
    if args.tuner_type == 'full':
        weight_gradient_bytes = vocabulary * config.hidden_size * config.element_size

    if lean_head:
        from swift_guard.speed.lean_head.cross_entropy import ACCELERATOR_BLOCK

        # Only one block of logits exists at a time, in the model's dtype and twice in fp32.
        block_logits = min(tokens * vocabulary, ACCELERATOR_BLOCK)
        block_bytes = block_logits * (2 * FP32_BYTES + config.element_size)
        # Each head saves its input. The gradient of an input is summed in fp32.
        hidden_state_bytes = tokens * config.hidden_size * (head_count * config.element_size + FP32_BYTES)
        return weight_gradient_bytes + block_bytes + hidden_state_bytes

    # Each head saves an fp32 softmax. Beside those, the logits of up to two heads exist, and later their gradients.
    bytes_per_logit = head_count * FP32_BYTES + config.element_size * min(2, head_count)
    return weight_gradient_bytes + tokens * vocabulary * bytes_per_logit


def activation_bytes(stage: Stage, stage_index: int) -> float:
    """Return the peak of the activations on one rank of this stage, in bytes."""
    config = stage.config
    args = stage.args
    chunks = [_chunk_activations(layers, config, args) for layers in stage.chunks]

    # All four terms are in elements per token.
    saved_per_chunk = sum(chunk.saved for chunk in chunks) / len(chunks)
    saved_by_layers = saved_per_chunk * _chunks_in_flight(stage_index, len(chunks), args)

    saved_by_mtp = _chunk_activations(stage.mtp_layers, config, args).saved

    # No kind of parallelism divides the vision tower's work, so it sees the tokens of all context-parallel ranks.
    tower_micro_batches = min(args.pipeline_model_parallel_size, args.num_microbatches)
    saved_by_tower = stage.tower_elements * args.context_parallel_size * tower_micro_batches

    temporary = max(chunk.temporary for chunk in chunks)
    if any(layer.has_experts for layer in stage.layers):
        temporary += 2 * _expert_imbalance_elements(config, args)  # the activations and their gradients

    elements_per_token = saved_by_layers + saved_by_mtp + saved_by_tower + temporary
    return elements_per_token * tokens_per_micro_batch(args) * config.element_size


def recomputed_layers(layers: list[Layer], args: SimpleNamespace) -> list[Layer]:
    """Return those layers of a model chunk that `--recompute_granularity full` runs again in the backward pass."""
    if args.recompute_granularity != 'full':
        return []
    if args.recompute_method == 'uniform':
        return layers
    return layers[: args.recompute_num_layers or 1]


def bytes_to_keep_all_layers(stage: Stage, stage_index: int) -> float:
    """Return the memory in which a rank could keep every recomputed layer, for all its micro-batches in flight."""
    args = stage.args
    elements = 0.0
    for layers in stage.chunks:
        for layer in recomputed_layers(layers, args):
            elements += _layer_elements(layer, stage.config, args, recomputed=[])
    elements_in_flight = elements / len(stage.chunks) * _chunks_in_flight(stage_index, len(stage.chunks), args)
    return elements_in_flight * tokens_per_micro_batch(args) * stage.config.element_size


def _chunks_in_flight(stage_index: int, chunk_count: int, args: SimpleNamespace) -> int:
    """Return the most forward passes of a model chunk that wait for their backward pass at one time."""
    stage_count = args.pipeline_model_parallel_size
    later_stages = stage_count - stage_index - 1
    warm_up_passes = later_stages  # in Megatron's 1F1B schedule
    if chunk_count > 1:  # in its interleaved schedule
        warm_up_passes = 2 * later_stages + (chunk_count - 1) * stage_count
    return min(warm_up_passes + 1, args.num_microbatches * chunk_count)


class _ChunkActivations(NamedTuple):
    """The activations of one model chunk for one micro-batch, in elements per token."""

    saved: float  # held from the forward pass until the backward pass
    temporary: float  # held for a moment within the backward pass


def _chunk_activations(layers: list[Layer], config: Config, args: SimpleNamespace) -> _ChunkActivations:
    """Return the activations of these layers under the job's recompute flags."""
    without_recompute = [_layer_elements(layer, config, args, recomputed=[]) for layer in layers]
    # The gradients of a layer's activations take about as much memory as the activations themselves.
    largest_layer = max(without_recompute, default=0)

    if args.recompute_granularity == 'full':
        layer_input = config.hidden_size / _sequence_parallel_size(args)
        recompute_layers = args.recompute_num_layers or 1
        if args.recompute_method == 'uniform':
            # Each group of layers saves only its input. The backward pass rebuilds one group at a time.
            group_count = math.ceil(len(layers) / recompute_layers)
            layers_per_group = min(recompute_layers, len(layers))
            return _ChunkActivations(saved=group_count * layer_input, temporary=(layers_per_group + 1) * largest_layer)
        # With the method `block`, the first layers save only their inputs, and the others save everything.
        saved = len(layers[:recompute_layers]) * layer_input + sum(without_recompute[recompute_layers:])
        return _ChunkActivations(saved=saved, temporary=2 * largest_layer)

    recomputed = []
    if args.recompute_granularity == 'selective':
        recomputed += args.recomputed_modules
    if args.moe_layer_recompute:
        recomputed.append('moe')
    saved = sum(_layer_elements(layer, config, args, recomputed) for layer in layers)
    return _ChunkActivations(saved=saved, temporary=largest_layer)


def _sequence_parallel_size(args: SimpleNamespace) -> int:
    """Return the number of ranks among which sequence parallelism divides the tokens."""
    return args.tensor_model_parallel_size if args.sequence_parallel else 1


def _layer_elements(layer: Layer, config: Config, args: SimpleNamespace, recomputed: list[str]) -> float:
    """Return what one layer saves on one rank, in elements per token. `recomputed` is as in --recompute_modules."""
    # Each of the two norms saves its input, and also its output unless that is recomputed.
    norm_tensors = 2 if 'layernorm' in recomputed else 4
    norms = norm_tensors * config.hidden_size / _sequence_parallel_size(args)

    attention = _attention_elements(layer, config) / args.tensor_model_parallel_size
    if args.unfused_attention and not layer.has_linear_attention and 'core_attn' not in recomputed:
        # Unfused attention saves the scores and their softmax: for each head, one value per token of the sequence.
        attention += 2 * config.num_attention_heads * args.seq_length / args.tensor_model_parallel_size

    if args.shares_prefixes:
        attention += _spread_elements(layer, config) / args.tensor_model_parallel_size

    if layer.has_experts:
        mlp = _moe_elements(config, args, recomputed)
    else:
        mlp = _dense_mlp_elements(config, args, recomputed)
    return norms + attention + mlp


def _attention_elements(layer: Layer, config: Config) -> float:
    """Return what a layer's attention saves, in elements per token, before tensor parallelism divides them."""
    if layer.has_linear_attention:
        key_width = (config.linear_num_key_heads or 0) * (config.linear_key_head_dim or 0)
        value_width = (config.linear_num_value_heads or 0) * (config.linear_value_head_dim or 0)
        projection = 2 * key_width + 2 * value_width  # queries, keys, values and the gate
        convolution = 2 * key_width + value_width  # queries, keys and values
        normalised_queries_and_keys = 2 * value_width  # repeated for each value head
        gated_output = 4 * value_width  # the output before, within and after its gate
        return projection + convolution + normalised_queries_and_keys + gated_output

    heads = config.num_attention_heads
    if config.multi_latent_attention:
        key_head_width = config.qk_head_dim + config.qk_pos_emb_head_dim
        # Queries and keys have the one width, and values and the output have the other.
        return 2 * heads * (key_head_width + config.v_head_dim)

    query_width = heads * config.kv_channels
    key_width = config.num_query_groups * config.kv_channels
    projection = query_width + 2 * key_width  # queries, keys and values
    rotated = query_width + key_width  # queries and keys after the rotary embedding
    output = query_width
    output_gate = 3 * query_width if config.attention_output_gate else 0
    return projection + rotated + output + output_gate


def _spread_elements(layer: Layer, config: Config) -> float:
    """Return what a layer saves in addition if prefixes are shared, in elements per token, before tensor parallelism.

    The attention kernel works on copies that are spread over all packed tokens, so its values and its output exist
    twice. The estimate must hold for a micro-batch in which next to nothing repeats, and so subtracts no shared token.
    """
    if layer.has_linear_attention:
        return 2 * (config.linear_num_value_heads or 0) * (config.linear_value_head_dim or 0)
    if config.multi_latent_attention:
        return 2 * config.num_attention_heads * config.v_head_dim
    return (config.num_query_groups + config.num_attention_heads) * config.kv_channels


def _tensors_per_mlp(config: Config) -> int:
    """Return how many tensors of its inner width an MLP saves: the inputs and the output of its activation function."""
    return 3 if config.gated_linear_unit else 2


def _dense_mlp_elements(config: Config, args: SimpleNamespace, recomputed: list[str]) -> float:
    """Return what an MLP without experts saves on one rank, in elements per token."""
    if 'mlp' in recomputed:
        return 0
    return _tensors_per_mlp(config) * config.ffn_hidden_size / args.tensor_model_parallel_size


def _usual_expert_load(args: SimpleNamespace) -> float:
    """Return the tokens that a rank's experts process, as a multiple of an even share. Padding can raise it above 1."""
    if args.moe_pad_expert_input_to_capacity:
        return args.moe_expert_capacity_factor or 1
    return 1


def _moe_elements(config: Config, args: SimpleNamespace, recomputed: list[str]) -> float:
    """Return what a mixture of experts saves on one rank, in elements per token.

    The rank's experts are assumed to get an even share of the tokens, which holds on average over all layers.
    """
    if 'moe' in recomputed:
        return 0

    # The router sends a copy of each token to each of its top-k experts.
    copies_per_token = config.moe_router_topk / _sequence_parallel_size(args) * _usual_expert_load(args)
    inner_tensors = _tensors_per_mlp(config)
    if 'moe_act' in recomputed:
        inner_tensors -= 1  # the activation function's output
    input_elements = config.hidden_size * args.expert_tensor_parallel_size
    routed_experts = copies_per_token * (input_elements + inner_tensors * config.moe_ffn_hidden_size)

    shared_experts = 0.0
    if 'shared_experts' not in recomputed:
        shared_width = config.moe_shared_expert_intermediate_size or 0
        shared_experts = _tensors_per_mlp(config) * shared_width / args.tensor_model_parallel_size

    # The router saves two fp32 numbers per expert, converted here to elements of the model's dtype.
    router = 2 * FP32_BYTES / config.element_size * config.num_moe_experts / _sequence_parallel_size(args)
    return routed_experts + shared_experts + router


def _expert_imbalance_elements(config: Config, args: SimpleNamespace) -> float:
    """Return the extra elements per token in the one layer in which this rank's experts get the most tokens."""
    # Loads are multiples of an even share. The fewer experts a rank has, the less their loads average out.
    peak_load = min(args.expert_model_parallel_size**0.5, args.moe_expert_capacity_factor or math.inf)
    usual_load = _usual_expert_load(args)

    input_elements = config.hidden_size * args.expert_tensor_parallel_size
    inner_elements = _tensors_per_mlp(config) * config.moe_ffn_hidden_size
    # While the layer runs, a token exists four times: as received, as sorted by expert, as computed and as sent back.
    at_peak = max(peak_load, usual_load) * (4 * input_elements + inner_elements)
    already_counted = usual_load * (input_elements + inner_elements)  # by `_moe_elements`
    return (at_peak - already_counted) * config.moe_router_topk / _sequence_parallel_size(args)
