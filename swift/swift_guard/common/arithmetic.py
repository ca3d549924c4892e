"""Count the floating-point operations (FLOPs) of a forward pass, from Megatron's model config.

Only matrix products are counted, at 2 FLOPs per multiply-add. MFU and the cost model of balancing use these counts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from swift_guard.upstream import Config

# The number of tokens that the kernels of linear attention process at once.
_LINEAR_ATTENTION_CHUNK = 64
# If the config sets one of these, the model has layers for which this module has no formula.
_UNMODELLED_OPTIONS = ('hybrid_layer_pattern', 'dsa_indexer_topk', 'csa_compress_ratios', 'moe_latent_size')


@dataclass(frozen=True)
class ModelFlops:
    """The FLOPs of the entire language model with its MTP layers, however the model is split over ranks."""

    # Numbers of layers.
    layers: int
    expert_layers: int
    # FLOPs per token.
    dense: int  # in the weights of the layers, without the routed experts
    experts: int  # in the routed experts that a token visits
    head: int  # in the output layer, for the main head and all MTP heads
    linear_attention: int  # in the recurrence of linear attention
    # FLOPs per combination of one query and one key.
    full_attention: int  # in all layers that attend to the entire sequence
    windowed_attention: int  # in all layers with a sliding window

    window: int  # the size of the sliding window in tokens, or 0
    complete: bool  # False if the counts only approximate some of the model's layers

    # The FLOPs per token that share-prefix saves for a repeated token. They are the part of `dense` and `experts` that
    # is neither in an MTP layer nor in the convolution of linear attention.
    shareable: int = 0
    shareable_head: int = 0  # the same for `head`, unless the cross-entropy is chunked

    @property
    def token(self) -> int:
        """Return the FLOPs per token that do not depend on the length of the sequence."""
        return self.dense + self.experts + self.head + self.linear_attention

    def attention(self, lengths: Any) -> Any:
        """Return the FLOPs of causal attention for each sequence. `lengths` is a NumPy array of floats."""
        keys_in_window = lengths.clip(max=self.window)
        full = self.full_attention * lengths * (lengths + 1) / 2
        windowed = self.windowed_attention * keys_in_window * (lengths - (keys_in_window - 1) / 2)
        return full + windowed


class _SoftmaxAttention(NamedTuple):
    """The sizes of one layer's ordinary or multi-latent attention."""

    weights: int
    query_and_value_width: int  # over all heads


class _LinearAttention(NamedTuple):
    """The sizes of one layer's linear attention."""

    weights: int  # in the projections
    convolution_weights: int
    multiplications: int  # per token, in the chunked delta rule


def _softmax_attention(config: Config) -> _SoftmaxAttention:
    """Return the sizes of multi-head, grouped-query or multi-latent attention."""
    if config.multi_latent_attention:
        return _multi_latent_attention(config)
    query_width = config.num_attention_heads * config.kv_channels
    key_width = config.num_query_groups * config.kv_channels
    # The query and output projections have the query's width. The key and value projections have the key's width.
    projection_width = 2 * query_width + 2 * key_width
    if config.attention_output_gate:
        projection_width += query_width
    return _SoftmaxAttention(config.hidden_size * projection_width, 2 * query_width)


def _multi_latent_attention(config: Config) -> _SoftmaxAttention:
    """Return the sizes of multi-latent attention, which projects through low-rank matrices."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    query_width = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim)
    value_width = heads * config.v_head_dim

    query_weights = hidden * query_width
    if config.q_lora_rank:
        query_weights = config.q_lora_rank * (hidden + query_width)

    latent_width = config.kv_lora_rank or 0
    down_weights = hidden * (latent_width + config.qk_pos_emb_head_dim)
    up_weights = latent_width * (heads * config.qk_head_dim + value_width)
    output_weights = value_width * hidden
    return _SoftmaxAttention(query_weights + down_weights + up_weights + output_weights, query_width + value_width)


def _linear_attention(config: Config) -> _LinearAttention:
    """Return the sizes of a gated delta net."""
    heads = config.linear_num_value_heads
    key_dim = config.linear_key_head_dim
    value_dim = config.linear_value_head_dim
    key_width = config.linear_num_key_heads * key_dim
    value_width = heads * value_dim

    projections = config.hidden_size * (2 * key_width + 3 * value_width + 2 * heads)
    convolution = (2 * key_width + value_width) * config.linear_conv_kernel_dim
    per_head = 3 * key_dim * value_dim + _LINEAR_ATTENTION_CHUNK * (3 * key_dim + 2 * value_dim)
    return _LinearAttention(projections, convolution, heads * per_head)


def _count_expert_layers(config: Config, mtp_layers: int) -> int:
    """Count the layers with routed experts. `moe_layer_freq` is a list of flags, or n for every n-th layer."""
    if not config.num_moe_experts:
        return 0
    frequency = config.moe_layer_freq
    if isinstance(frequency, list):
        has_experts = [bool(flag) for flag in frequency]
    elif frequency:
        has_experts = [index % frequency == 0 for index in range(config.num_layers)]
    else:
        has_experts = [True] * config.num_layers

    count = has_experts.count(True)
    if has_experts[-1]:  # an MTP layer is built like the last layer
        count += mtp_layers
    return count


def _count_all_but_every_nth(frequency: int | list[int] | None, layers: int) -> int:
    """Count the layers that a pattern selects: a list of flags, n for all but every n-th layer, or None for all."""
    if isinstance(frequency, list):
        return sum(1 for flag in frequency if flag)
    if not frequency:
        return layers
    return sum(1 for number in range(1, layers + 1) if number % frequency != 0)


def _weights_per_mlp_unit(config: Config) -> int:
    """Return an MLP's weights per unit of its intermediate size. A gated MLP has three matrices, and others two."""
    matrices = 3 if config.gated_linear_unit else 2
    return matrices * config.hidden_size


def _dense_mlp_weights(config: Config, layers: int, expert_layers: int) -> int:
    """Count the MLP weights that every token passes: dense MLPs, routers and shared experts."""
    per_unit = _weights_per_mlp_unit(config)
    dense_mlp = per_unit * config.ffn_hidden_size
    router = config.hidden_size * (config.num_moe_experts or 0)
    shared_expert = per_unit * (config.moe_shared_expert_intermediate_size or 0)
    return (layers - expert_layers) * dense_mlp + expert_layers * (router + shared_expert)


def of(config: Config) -> ModelFlops:
    """Count the FLOPs of the model that this config describes."""
    hidden = config.hidden_size
    mtp_layers = getattr(config, 'mtp_unroll_steps', None) or 0
    layers = config.num_layers + mtp_layers
    expert_layers = _count_expert_layers(config, mtp_layers)

    linear_layers = 0
    linear_frequency = getattr(config, 'linear_attention_freq', None)
    if linear_frequency and config.linear_num_value_heads:
        linear_layers = _count_all_but_every_nth(linear_frequency, config.num_layers)
    linear = _LinearAttention(weights=0, convolution_weights=0, multiplications=0)
    if linear_layers:
        linear = _linear_attention(config)

    softmax_layers = layers - linear_layers
    softmax = _softmax_attention(config)
    window = 0
    if config.window_size:
        window = config.window_size[0] + 1  # the earlier tokens, and the token itself
    windowed_layers = 0
    if window:
        selected_layers = _count_all_but_every_nth(config.window_attn_skip_freq, config.num_layers)
        windowed_layers = min(config.num_layers - linear_layers, selected_layers)

    dense_weights = softmax_layers * softmax.weights + linear_layers * (linear.weights + linear.convolution_weights)
    dense_weights += _dense_mlp_weights(config, layers, expert_layers)
    dense_weights += mtp_layers * 2 * hidden * hidden  # an MTP layer projects a hidden state and an embedding to one
    expert_weights = _weights_per_mlp_unit(config) * (config.moe_ffn_hidden_size or 0)

    decoder_expert_layers = _count_expert_layers(config, mtp_layers=0)
    shareable_weights = (softmax_layers - mtp_layers) * softmax.weights + linear_layers * linear.weights
    shareable_weights += _dense_mlp_weights(config, config.num_layers, decoder_expert_layers)
    shareable_weights += decoder_expert_layers * config.moe_router_topk * expert_weights

    vocabulary = getattr(config, 'padded_vocab_size', None) or 0
    head_weights = 0
    if getattr(config, 'task_type', 'causal_lm') == 'causal_lm':
        head_weights = (1 + mtp_layers) * hidden * vocabulary

    has_unmodelled_layers = any(getattr(config, name, None) for name in _UNMODELLED_OPTIONS)
    return ModelFlops(
        layers=layers,
        expert_layers=expert_layers,
        dense=2 * dense_weights,
        experts=2 * expert_layers * config.moe_router_topk * expert_weights,
        head=2 * head_weights,
        linear_attention=2 * linear_layers * linear.multiplications,
        full_attention=2 * (softmax_layers - windowed_layers) * softmax.query_and_value_width,
        windowed_attention=2 * windowed_layers * softmax.query_and_value_width,
        window=window,
        complete=bool(vocabulary) and not has_unmodelled_layers,
        shareable=2 * shareable_weights,
        shareable_head=0 if mtp_layers else 2 * head_weights,
    )
