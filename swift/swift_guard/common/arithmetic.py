"""The floating-point operations of a forward pass, from Megatron's config. Only matrix products count."""

from dataclasses import dataclass
from typing import Any

from swift_guard.upstream import Config

_CHUNK = 64  # the tokens that linear attention's kernels take at once


@dataclass(frozen=True)
class Arithmetic:
    """Of the whole language model with its MTP layers, however it is split."""

    layers: int
    expert_layers: int
    dense: int  # for a token, in the layers' weights but for the routed experts
    experts: int  # for a token
    head: int  # for a token, in all heads
    recurrence: int  # for a token, in linear attention
    pair: int  # for a query and a key, in all layers that attend to the whole sequence
    windowed_pair: int
    window: int
    complete: bool  # false if the model has layers that these figures only resemble

    @property
    def token(self) -> int:
        return self.dense + self.experts + self.head + self.recurrence

    def attention(self, lengths: Any) -> Any:
        """For each causal sequence of a NumPy array of floats."""
        near = lengths.clip(max=self.window)
        return self.pair * lengths * (lengths + 1) / 2 + self.windowed_pair * near * (lengths - (near - 1) / 2)


def _pattern(frequency: int | list[int] | None, layers: int, *, every_nth: bool) -> list[bool]:
    """A list names the layers. A number names each n-th one from the first, or all but each n-th one."""
    if isinstance(frequency, list):
        return [bool(each) for each in frequency]
    if not frequency:
        return [True] * layers
    return [index % frequency == 0 if every_nth else (index + 1) % frequency != 0 for index in range(layers)]


def _softmax_attention(config: Config) -> tuple[int, int]:
    """Its weights, and the width of a query and a value over all heads."""
    width, heads = config.hidden_size, config.num_attention_heads
    if not config.multi_latent_attention:
        queries, keys = heads * config.kv_channels, config.num_query_groups * config.kv_channels
        return width * ((2 + config.attention_output_gate) * queries + 2 * keys), 2 * queries
    queries, values = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim), heads * config.v_head_dim
    to_queries = config.q_lora_rank * (width + queries) if config.q_lora_rank else width * queries
    latent = config.kv_lora_rank or 0
    to_keys = width * (latent + config.qk_pos_emb_head_dim) + latent * (heads * config.qk_head_dim + values)
    return to_queries + to_keys + values * width, queries + values


def _linear_attention(config: Config) -> tuple[int, int]:
    """Its weights, and the multiplications of the chunked delta rule for a token."""
    heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    keys, values = config.linear_num_key_heads * key, heads * value
    weights = config.hidden_size * (2 * keys + 3 * values + 2 * heads)
    convolution = (2 * keys + values) * config.linear_conv_kernel_dim
    return weights + convolution, heads * (3 * key * value + _CHUNK * (3 * key + 2 * value))


def of(config: Config) -> Arithmetic:
    count, width, mtp = config.num_layers, config.hidden_size, getattr(config, 'mtp_unroll_steps', None) or 0
    routed = _pattern(config.moe_layer_freq, count, every_nth=True) if config.num_moe_experts else [False]
    expert_layers = sum(routed) + mtp * routed[-1]
    frequency = getattr(config, 'linear_attention_freq', None)
    linear = sum(_pattern(frequency, count, every_nth=False)) if frequency and config.linear_num_value_heads else 0
    window = config.window_size[0] + 1 if config.window_size else 0
    windowed = min(count - linear, sum(_pattern(config.window_attn_skip_freq, count, every_nth=False))) if window else 0
    softmax, unit = count + mtp - linear, (3 if config.gated_linear_unit else 2) * width
    softmax_weights, pair = _softmax_attention(config)
    linear_weights, recurrence = _linear_attention(config) if linear else (0, 0)
    beside_experts = width * (config.num_moe_experts or 0) + unit * (config.moe_shared_expert_intermediate_size or 0)
    mlps = (count + mtp - expert_layers) * unit * config.ffn_hidden_size + expert_layers * beside_experts
    has_head = getattr(config, 'task_type', 'causal_lm') == 'causal_lm'
    vocabulary = getattr(config, 'padded_vocab_size', None) or 0
    unusual = ('hybrid_layer_pattern', 'dsa_indexer_topk', 'csa_compress_ratios', 'moe_latent_size')
    return Arithmetic(
        layers=count + mtp,
        expert_layers=expert_layers,
        dense=2 * (softmax * softmax_weights + linear * linear_weights + mlps + mtp * 2 * width * width),
        experts=2 * expert_layers * config.moe_router_topk * unit * (config.moe_ffn_hidden_size or 0),
        head=2 * (1 + mtp) * width * vocabulary if has_head else 0,
        recurrence=2 * linear * recurrence,
        pair=2 * (softmax - windowed) * pair,
        windowed_pair=2 * windowed * pair,
        window=window,
        complete=bool(vocabulary) and not any(getattr(config, name, None) for name in unusual),
    )
