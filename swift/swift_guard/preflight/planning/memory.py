"""The peak memory of one rank. Activations are worked out from what each layer keeps for its backward pass."""

import math
from types import SimpleNamespace

from swift_guard.preflight.planning.inventory import Layer, Stage
from swift_guard.speed.balance import padding
from swift_guard.upstream import Config

_FP32 = 4
# The device context, library workspaces and the collectives' buffers, and what the caching allocator holds in reserve.
RUNTIME_BYTES, ALLOCATOR_SLACK = 9 << 29, 0.15
BYTES_AN_EXPERT_PEER, MAX_EXPERT_PEERS = 1 << 29, 7  # all-to-all connects every pair of ranks
COMFORTABLE = 0.85  # of a device: real jobs have needed more than the estimate
PROCESS_BYTES = 4 << 30  # on the host: a rank's interpreter and libraries


def tokens_in_a_micro_batch(args: SimpleNamespace) -> float:
    """On one rank, if every sample is as long as it may be. A pack counts both answers of a pair."""
    answers = 2 if args.rlhf_type in ('dpo', 'rm') and not args.packing else 1
    sequences = args.micro_batch_size * answers
    length = padding.rounded_up(args.seq_length, padding.of_each_sequence(args.context_parallel_size))
    if args.padding_free:
        tokens = padding.rounded_up(sequences * length, args.padding_to)
    else:
        tokens = sequences * padding.rounded_up(length, args.padding_to)
    return tokens / args.context_parallel_size


def _sequence_shards(args: SimpleNamespace) -> int:
    return args.tensor_model_parallel_size if args.sequence_parallel else 1


def _attention_width(layer: Layer, config: Config) -> float:
    """Elements kept for a token, before tensor parallelism divides them."""
    if layer.linear_attention:
        keys = (config.linear_num_key_heads or 0) * (config.linear_key_head_dim or 0)
        values = (config.linear_num_value_heads or 0) * (config.linear_value_head_dim or 0)
        # The projection, the convolution, the normalised queries and keys, and the output around its gate.
        return (2 * keys + 2 * values) + (2 * keys + values) + 2 * values + 4 * values
    heads = config.num_attention_heads
    if config.multi_latent_attention:
        return 2 * heads * (config.qk_head_dim + config.qk_pos_emb_head_dim + config.v_head_dim)
    queries, keys = heads * config.kv_channels, config.num_query_groups * config.kv_channels
    projected, rotated, output = queries + 2 * keys, queries + keys, queries
    return projected + rotated + output + 3 * queries * config.attention_output_gate


def _mlp_width(layer: Layer, config: Config, args: SimpleNamespace, recomputed: list[str]) -> float:
    """Elements kept for a token on one rank. Over all layers, its experts have their even share."""
    per_unit, tp = 3 if config.gated_linear_unit else 2, args.tensor_model_parallel_size
    if not layer.experts:
        return 0 if 'mlp' in recomputed else per_unit * config.ffn_hidden_size / tp
    if 'moe' in recomputed:
        return 0
    copies = config.moe_router_topk / _sequence_shards(args)
    if args.moe_pad_expert_input_to_capacity:
        copies *= args.moe_expert_capacity_factor or 1
    inner = (per_unit - ('moe_act' in recomputed)) * config.moe_ffn_hidden_size
    routed = copies * (config.hidden_size * args.expert_tensor_parallel_size + inner)
    shared = 0 if 'shared_experts' in recomputed else per_unit * (config.moe_shared_expert_intermediate_size or 0) / tp
    return routed + shared + 2 * _FP32 / config.element_size * config.num_moe_experts / _sequence_shards(args)


def _busiest_experts(config: Config, args: SimpleNamespace) -> float:
    """Elements a token beyond the even share, in the layer in which this rank's experts are the most chosen."""
    # The fewer of the experts a rank has, the less their loads even out.
    load = min(args.expert_model_parallel_size**0.5, args.moe_expert_capacity_factor or math.inf)
    even = (args.moe_expert_capacity_factor or 1) if args.moe_pad_expert_input_to_capacity else 1
    token = config.hidden_size * args.expert_tensor_parallel_size
    inner = (3 if config.gated_linear_unit else 2) * config.moe_ffn_hidden_size
    # A token is there as received, as sorted by expert, as computed and as sent back.
    surplus = max(load, even) * (4 * token + inner) - even * (token + inner)
    return surplus * config.moe_router_topk / _sequence_shards(args)


def _kept_by(layer: Layer, config: Config, args: SimpleNamespace, recomputed: list[str]) -> float:
    """Elements a token. Each of the two norms keeps its input and its output."""
    norms = (2 if 'layernorm' in recomputed else 4) * config.hidden_size / _sequence_shards(args)
    attention = _attention_width(layer, config) / args.tensor_model_parallel_size
    if args.unfused_attention and not layer.linear_attention and 'core_attn' not in recomputed:
        attention += 2 * config.num_attention_heads * args.seq_length / args.tensor_model_parallel_size
    return norms + attention + _mlp_width(layer, config, args, recomputed)


def _kept_by_a_chunk(layers: list[Layer], config: Config, args: SimpleNamespace) -> tuple[float, float]:
    """Elements a token: until the backward pass, and for a moment within it."""
    whole = [_kept_by(layer, config, args, []) for layer in layers]
    one_input, together = config.hidden_size / _sequence_shards(args), args.recompute_num_layers or 1
    # A backward pass needs about as much again for the gradients of one layer's activations.
    working = max(whole, default=0)
    if args.recompute_granularity == 'full' and args.recompute_method == 'uniform':
        return math.ceil(len(layers) / together) * one_input, (min(together, len(layers)) + 1) * working
    if args.recompute_granularity == 'full':
        return len(layers[:together]) * one_input + sum(whole[together:]), 2 * working
    recomputed = args.recompute if args.recompute_granularity == 'selective' else []
    recomputed = [*recomputed, 'moe'] if args.moe_layer_recompute else recomputed
    return sum(_kept_by(layer, config, args, recomputed) for layer in layers), working


def _chunks_in_flight(index: int, chunks: int, args: SimpleNamespace) -> int:
    """Forward passes whose backward pass is still to come, at the most."""
    stages, later = args.pipeline_model_parallel_size, args.pipeline_model_parallel_size - index - 1
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    return min(warm_up + 1, args.num_microbatches * chunks)


def activation_bytes(stage: Stage, index: int) -> float:
    config, args = stage.config, stage.args
    chunks = [_kept_by_a_chunk(layers, config, args) for layers in stage.chunks]
    kept = sum(kept for kept, _ in chunks) / len(chunks) * _chunks_in_flight(index, len(chunks), args)
    mtp = _kept_by_a_chunk(stage.mtp_layers, config, args)[0]
    working = max(working for _, working in chunks)
    if any(layer.experts for layers in stage.chunks for layer in layers):
        working += 2 * _busiest_experts(config, args)  # with their gradients
    # No kind of parallelism divides a tower's work.
    tower = (
        stage.tower_elements
        * args.context_parallel_size
        * min(args.pipeline_model_parallel_size, args.num_microbatches)
    )
    return (kept + mtp + tower + working) * tokens_in_a_micro_batch(args) * config.element_size


def logit_bytes(stage: Stage, lean: bool) -> float:
    config, args = stage.config, stage.args
    if 'head' not in stage.parts or args.task_type != 'causal_lm':
        return 0
    tokens, vocabulary = tokens_in_a_micro_batch(args), config.padded_vocab_size / args.tensor_model_parallel_size
    gradient = vocabulary * config.hidden_size * config.element_size * (args.tuner_type == 'full')
    heads = 1 + (config.mtp_unroll_steps or 0)
    if lean:
        from swift_guard.speed.lean_head.cross_entropy import ACCELERATOR_BLOCK

        block = min(tokens * vocabulary, ACCELERATOR_BLOCK) * (2 * _FP32 + config.element_size)
        return gradient + block + tokens * config.hidden_size * (heads * config.element_size + _FP32)
    # Each head keeps an fp32 softmax. The logits, and later their gradient, exist beside it.
    return gradient + tokens * vocabulary * (heads * _FP32 + config.element_size * min(2, heads))


def peak(stage: Stage, index: int, *, lean: bool, precomputed: bool) -> dict[str, int]:
    """Bytes, by what they are for."""
    activations, logits = activation_bytes(stage, index), logit_bytes(stage, lean)
    peers = min(stage.args.expert_model_parallel_size - 1, MAX_EXPERT_PEERS) if stage.config.num_moe_experts else 0
    parts = {
        **{name: getattr(stage, name) for name in ('weights', 'gradients', 'optimizer')},
        'activations': activations,
        'logits': logits,
        'reference': 0 if precomputed and stage.args.rlhf_type == 'dpo' else stage.reference,
        'runtime': RUNTIME_BYTES + peers * BYTES_AN_EXPERT_PEER + ALLOCATOR_SLACK * (activations + logits),
    }
    return {name: int(size) for name, size in parts.items()}


def host_bytes_a_node(stages: list[Stage], nodes: int, ranks_per_node: int) -> int:
    """On the fullest node. Megatron numbers the ranks stage by stage."""
    per_stage = nodes * ranks_per_node // len(stages)
    by_rank = [PROCESS_BYTES + stage.host_optimizer for stage in stages for _ in range(per_stage)]
    return max(sum(by_rank[node * ranks_per_node :][:ranks_per_node]) for node in range(nodes))
