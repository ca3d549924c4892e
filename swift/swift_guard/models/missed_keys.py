"""Work out the values of Megatron's config that mcore-bridge fails to derive from a checkpoint's config.

Each function changes `values`, the keyword arguments of Megatron's config, and leaves them alone for a config that
upstream reads correctly. Where two keys contradict each other, upstream's reading stays, because the checkpoint's
weights may agree with it. config_differences.py then warns.
"""

from functools import partial
from pathlib import Path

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


def untie_head(values: Json, hf_config: HfConfig, mcore_model: str | None) -> None:
    """Give the model a head of its own, if only its text config says that the embedding is the head.

    In Qwen3-VL-MoE and Qwen2.5-Omni that is the text config's default, so every config that transformers saves has it.
    """
    is_tied_upstream = not values.get('untie_embeddings_and_output_weights', True)
    if not is_tied_upstream or described.is_tied_by_outer_config(hf_config) is not False:
        return
    if _has_own_head(hf_config.name_or_path, mcore_model):
        values['untie_embeddings_and_output_weights'] = True


def _has_own_head(model_folder: str, mcore_model: str | None) -> bool:
    """Return whether the weights that the job loads include a head. A job that tied its head has saved none."""
    if mcore_model:
        indexes = Path(mcore_model).glob('iter_*/.metadata')
        return any(b'output_layer.weight' in index.read_bytes() for index in indexes)

    index = Path(model_folder, 'model.safetensors.index.json')
    if index.is_file():
        return 'lm_head.weight' in index.read_text()
    single_file = Path(model_folder, 'model.safetensors')
    if not single_file.is_file():
        return False

    from safetensors import safe_open

    with safe_open(single_file, 'pt') as tensors:
        names = tensors.keys()
    return any(name.endswith('lm_head.weight') for name in names)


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

    if getattr(text, key) not in described.FOLLOWED_ACTIVATIONS:
        return
    function_name, options = described.FOLLOWED_ACTIVATIONS[getattr(text, key)]
    function = getattr(torch.nn.functional, function_name)
    if options:  # Megatron recognises the plain functions by their identity
        function = partial(function, **options)
    values.update(swiglu=False, gated_linear_unit=True, activation_func=function)


def _set_rope(values: Json, text: HfConfig) -> None:
    theta = getattr(text, 'rope_theta', None)
    if isinstance(theta, float) and not theta.is_integer():  # upstream cuts off the fraction
        values['rotary_base'] = theta

    # Upstream prefers the factor at the top of the config, where some classes put their default.
    parameters = described.rope_parameters(text)
    if described.family(text) and parameters.get('partial_rotary_factor') is not None:
        values['partial_rotary_factor'] = parameters['partial_rotary_factor']

    # LongRoPE changes its frequencies at this length. Upstream looks for it only at the top of the config.
    original_length = parameters.get('original_max_position_embeddings')
    if described.family(text) and parameters.get('rope_type') == 'longrope' and original_length:
        values.setdefault('original_max_position_embeddings', original_length)

    states_interleaving = 'mrope_interleaved' in parameters or 'interleaved' in parameters
    always_interleaves = described.family(text) in described.WITH_INTERLEAVED_MROPE
    if always_interleaves and 'mrope_section' in values and not states_interleaving:
        values['mrope_interleaved'] = True
