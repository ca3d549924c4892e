"""Work out the values of Megatron's config that mcore-bridge fails to derive from a checkpoint's config.

Each function changes `values`, the keyword arguments of Megatron's config, and leaves them alone for a config that
upstream reads correctly. Where two keys contradict each other, upstream's reading stays, because the checkpoint's
weights may agree with it. config_differences.py then warns.
"""

from functools import partial

from swift_guard.models import described
from swift_guard.models.described import HfConfig
from swift_guard.upstream import Json, torch


def complete(values: Json, hf_config: HfConfig) -> None:
    """Add everything that does not depend on the job."""
    text = described.text_config(hf_config)
    _set_layer_patterns(values, text)
    _set_activation(values, text)
    _set_rope(values, text)
    if described.family(text) in described.QK_NORM_KEYS:
        values.setdefault('qk_layernorm', True)


def set_windows(values: Json, hf_config: HfConfig, max_length: int | None) -> None:
    """Add the sliding windows, unless no sample is long enough for them to hide a token."""
    text = described.text_config(hf_config)
    layers = described.window_layers(text)
    if layers is None or 'window_size' in values or not described.exceeds(max_length, text.sliding_window):
        return
    # transformers counts the query's own token as part of the window, and Megatron does not.
    values['window_size'] = f'{text.sliding_window - 1},0'
    values['window_attn_skip_freq'] = _pattern(layers)


def _pattern(layers: list[bool]) -> str:
    """Return one flag per layer in Megatron's notation, such as `[0,1,1]`."""
    return '[' + ','.join(str(int(flag)) for flag in layers) + ']'


def _set_layer_patterns(values: Json, text: HfConfig) -> None:
    """Say which layers have experts, which have linear attention, and which skip RoPE."""
    with_experts = described.expert_layers(text)
    if with_experts and getattr(text, 'first_k_dense_replace', None) is None:
        if not all(with_experts) or 'moe_layer_freq' in values:
            values['moe_layer_freq'] = _pattern(with_experts)
        if not all(with_experts):
            values.setdefault('ffn_hidden_size', text.intermediate_size)  # upstream drops it for Qwen's MoE models

    with_linear_attention = described.linear_attention_layers(text)
    if with_linear_attention and getattr(text, 'full_attention_interval', None) is None:
        values['linear_attention_freq'] = _pattern(with_linear_attention)

    without_rope = described.layers_without_rope(text)
    if without_rope:
        values['no_rope_freq'] = _pattern(without_rope)


def _set_activation(values: Json, text: HfConfig) -> None:
    """Replace SiLU, which upstream uses whatever the config names, and the fixed limit of gpt-oss."""
    name = described.family(text)
    if name == 'gpt_oss' and getattr(text, 'swiglu_limit', None) is not None:
        values['activation_func_clamp_value'] = text.swiglu_limit

    key = described.activation_key(text)
    if name is None or key is None or not values.get('swiglu', True):
        return
    # Linear attention would use the function too, and its kernels have only SiLU. With biases, ms-swift keeps the
    # fused activation on, which approximates GELU.
    if 'linear_attention_freq' in values or values.get('add_bias_linear'):
        return

    functional = torch.nn.functional
    approximate_gelu = partial(functional.gelu, approximate='tanh')
    functions = {
        'gelu': functional.gelu,
        'gelu_new': approximate_gelu,
        'gelu_pytorch_tanh': approximate_gelu,
        'relu': functional.relu,
    }
    function = functions.get(getattr(text, key))
    if function is not None:
        values.update(swiglu=False, gated_linear_unit=True, activation_func=function)


def _set_rope(values: Json, text: HfConfig) -> None:
    theta = getattr(text, 'rope_theta', None)
    if isinstance(theta, float) and not theta.is_integer():  # upstream cuts off the fraction
        values['rotary_base'] = theta

    # LongRoPE changes its frequencies at this length. Upstream looks for it only at the top of the config.
    parameters = described.rope_parameters(text)
    original_length = parameters.get('original_max_position_embeddings')
    if described.family(text) and parameters.get('rope_type') == 'longrope' and original_length:
        values.setdefault('original_max_position_embeddings', original_length)

    states_interleaving = 'mrope_interleaved' in parameters or 'interleaved' in parameters
    always_interleaves = described.family(text) in described.WITH_INTERLEAVED_MROPE
    if always_interleaves and 'mrope_section' in values and not states_interleaving:
        values['mrope_interleaved'] = True
