"""Read from a checkpoint's config which model it describes.

A config does not say everything: transformers' class for the model type decides which keys count, and what holds
without a key. The tables here record those decisions, and tests/conformance/config_keys.py checks them against
transformers. A checkpoint that comes with its publisher's own code has no `family`, so no table applies to it.
"""

from types import SimpleNamespace
from typing import Any

from swift_guard.upstream import NESTED_CONFIGS, ROLLOUT_METHODS, Arguments

HfConfig = Any  # a config object of transformers, or a `StatedConfig`

# The families whose config keys tests/conformance/config_keys.py compares between Megatron and transformers.
COMPARED_FAMILIES = {
    'deepseek_v2',
    'deepseek_v3',
    'dots1',
    'ernie4_5',
    'ernie4_5_moe',
    'glm4',
    'glm4_moe',
    'glm4_moe_lite',
    'glm4v',
    'glm4v_moe',
    'gpt_oss',
    'hy_v3',
    'internvl',
    'llama',
    'llama4',
    'minicpmv4_6',
    'minimax_m2',
    'muse_glimmer',
    'olmoe',
    'qwen2',
    'qwen2_5_omni',
    'qwen2_5_vl',
    'qwen2_moe',
    'qwen2_vl',
    'qwen3',
    'qwen3_5',
    'qwen3_5_moe',
    'qwen3_moe',
    'qwen3_next',
    'qwen3_omni_moe',
    'qwen3_vl',
    'qwen3_vl_moe',
}
_WINDOWS_BY_LAYER_TYPE = {
    'dots1',
    'gpt_oss',
    'muse_glimmer',
    'qwen2',
    'qwen2_5_omni',
    'qwen2_5_vl',
    'qwen2_moe',
    'qwen2_vl',
    'qwen3',
}
_WINDOWS_IN_EVERY_LAYER = {'qwen3_moe'}
_EXPERTS_BY_SPARSE_STEP = {'qwen2_moe', 'qwen3_moe', 'qwen3_next', 'qwen3_omni_moe', 'qwen3_vl_moe'}
_EXPERTS_BY_MLP_TYPE = {'glm4_moe_lite', 'glm_moe_dsa', 'hy_v3'}
WITH_LINEAR_ATTENTION = {'qwen3_5', 'qwen3_5_moe', 'qwen3_next'}
# In these multimodal models, transformers reads `tie_word_embeddings` from the config around the language model's.
TIED_BY_OUTER_CONFIG = {
    'glm4v',
    'glm4v_moe',
    'internvl',
    'minicpmv4_6',
    'muse_glimmer',
    'qwen2_5_omni',
    'qwen2_5_vl',
    'qwen2_vl',
    'qwen3_5',
    'qwen3_5_moe',
    'qwen3_omni_moe',
    'qwen3_vl',
    'qwen3_vl_moe',
}
# These models always normalise their queries and keys. Upstream does so only if this key is true.
QK_NORM_KEYS = {'hy_v3': 'qk_norm', 'minimax_m2': 'use_qk_norm'}
WITH_INTERLEAVED_MROPE = {'qwen3_5', 'qwen3_5_moe', 'qwen3_omni_moe', 'qwen3_vl', 'qwen3_vl_moe'}
# The activations other than SiLU that missed_keys.py gives to Megatron -> torch's function and its options.
FOLLOWED_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    'gelu': ('gelu', {}),
    'gelu_new': ('gelu', {'approximate': 'tanh'}),
    'gelu_pytorch_tanh': ('gelu', {'approximate': 'tanh'}),
    'relu': ('relu', {}),
}
# The other tasks have a new head, or none.
TASKS_WITH_LM_HEAD = ('causal_lm', 'generative_reranker')


class StatedConfig(SimpleNamespace):
    """The keys of a config.json for which transformers has a class, where transformers cannot be imported."""


def text_config(hf_config: HfConfig) -> HfConfig:
    """Return the config of the language model, which is `hf_config` itself for a text model."""
    for name in NESTED_CONFIGS:
        nested = getattr(hf_config, name, None)
        if nested is not None:
            hf_config = nested
    return hf_config


def family(config: HfConfig) -> str | None:
    """Return the model type without `_text`, or None if the config's class is not one of transformers."""
    if not isinstance(config, StatedConfig) and not type(config).__module__.startswith('transformers.'):
        return None
    return str(config.model_type).removesuffix('_text')


def rope_parameters(text: HfConfig) -> dict[str, Any]:
    """Return the RoPE parameters, which transformers 4 calls `rope_scaling`."""
    parameters = getattr(text, 'rope_parameters', None) or getattr(text, 'rope_scaling', None)
    return parameters if isinstance(parameters, dict) else {}


def longest_sample(args: Arguments) -> int | None:
    """Return the most tokens that a sample of this job can have, or None if there is no limit."""
    if getattr(args, 'max_length', None) is None:  # `swift export` passes arguments that lack this flag
        return None
    if args.rlhf_type in ROLLOUT_METHODS:
        return None  # generated responses come on top of --max_length
    return int(args.max_length)


def exceeds(max_length: int | None, tokens: int) -> bool:
    """Return whether a sample can be longer than this many tokens."""
    return max_length is None or max_length > tokens


def layers_of_type(text: HfConfig, layer_type: str) -> list[bool] | None:
    """Return for each layer whether `layer_types` gives it this type, or None if that key does not cover all layers."""
    layer_types = getattr(text, 'layer_types', None) or []
    if len(layer_types) < text.num_hidden_layers:
        return None
    return [each == layer_type for each in layer_types[: text.num_hidden_layers]]


def window_layers(text: HfConfig) -> list[bool] | None:
    """Return for each layer whether it attends within `sliding_window`, or None if no layer does."""
    name = family(text)
    if name not in _WINDOWS_BY_LAYER_TYPE | _WINDOWS_IN_EVERY_LAYER:
        return None
    if not text.sliding_window or not getattr(text, 'use_sliding_window', True):
        return None
    if name in _WINDOWS_IN_EVERY_LAYER:
        return [True] * int(text.num_hidden_layers)
    layers = layers_of_type(text, 'sliding_attention')
    return layers if layers and any(layers) else None


def linear_attention_layers(text: HfConfig) -> list[bool] | None:
    """Return for each layer whether it has linear attention, or None for a model without such layers."""
    if family(text) not in WITH_LINEAR_ATTENTION:
        return None
    return layers_of_type(text, 'linear_attention')


def layers_without_rope(text: HfConfig) -> list[bool] | None:
    """Return for each layer of Llama 4 whether it skips RoPE, or None for another model."""
    if family(text) != 'llama4' or len(text.no_rope_layers) < text.num_hidden_layers:
        return None
    # Despite the key's name, a 1 stands for a layer that uses RoPE.
    return [not uses_rope for uses_rope in text.no_rope_layers[: text.num_hidden_layers]]


def expert_layer_keys(text: HfConfig) -> list[str]:
    """Return the keys that decide which layers have experts, for the models in which Megatron misses one of them."""
    name = family(text)
    if name in _EXPERTS_BY_SPARSE_STEP:
        return ['mlp_only_layers', 'decoder_sparse_step']
    if name in _EXPERTS_BY_MLP_TYPE and getattr(text, 'mlp_layer_types', None):
        return ['mlp_layer_types']
    if name == 'ernie4_5_moe':
        return ['moe_layer_interval', 'moe_layer_start_index', 'moe_layer_end_index']
    if name == 'llama4':
        return ['moe_layers']
    return []


def expert_layers(text: HfConfig) -> list[bool] | None:
    """Return for each layer whether it has experts, or None for a model that has no `expert_layer_keys`."""
    if not expert_layer_keys(text):
        return None
    return [_has_experts(text, index) for index in range(text.num_hidden_layers)]


def _has_experts(text: HfConfig, index: int) -> bool:
    name = family(text)
    number = index + 1
    if name in _EXPERTS_BY_SPARSE_STEP:
        return index not in text.mlp_only_layers and number % text.decoder_sparse_step == 0
    if name in _EXPERTS_BY_MLP_TYPE:
        return 'dense' not in text.mlp_layer_types[index:number]
    if name == 'ernie4_5_moe':
        is_in_range = text.moe_layer_start_index <= index <= text.moe_layer_end_index
        return bool(is_in_range and number % text.moe_layer_interval == 0)
    return index in text.moe_layers


def activation_key(text: HfConfig) -> str | None:
    """Return the key that names the activation function of the MLPs, or None if no key does."""
    if family(text) == 'gpt_oss':  # its config has `hidden_act`, but its experts have an activation of their own
        return None
    for key in ('hidden_activation', 'hidden_act'):
        if isinstance(getattr(text, key, None), str):
            return key
    return None


def is_tied_by_outer_config(hf_config: HfConfig) -> bool | None:
    """Return whether the embedding is also the head, or None for a model whose text config decides that."""
    if family(hf_config) not in TIED_BY_OUTER_CONFIG:
        return None
    outer = getattr(hf_config, 'thinker_config', hf_config)
    return bool(getattr(outer, 'tie_word_embeddings', False))
