"""Find the keys of a checkpoint's config that Megatron's model does not follow. Start reading at `find`.

Each check compares what the config describes with Megatron's config as it was built. So a difference is also found if
the patch that removes it is off.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard.models import described, llama4, routing
from swift_guard.models.described import HfConfig
from swift_guard.patching import patch_named
from swift_guard.upstream import Config, torch

# In transformers' classes for these models, `attention_bias` also gives the attention's output projection a bias.
_OUTPUT_BIAS_WITH_ATTENTION_BIAS = {
    'deepseek_v2',
    'deepseek_v3',
    'deepseek_v32',
    'dots1',
    'glm4_moe_lite',
    'glm_moe_dsa',
    'hy_v3',
    'llama',
    'llama4',
    'muse_glimmer',
    'olmoe',
    'qwen3',
    'qwen3_5',
    'qwen3_5_moe',
    'qwen3_moe',
    'qwen3_next',
    'qwen3_omni_moe',
    'qwen3_vl',
    'qwen3_vl_moe',
}
_ALWAYS_WITH_QKV_BIAS = {'glm4v', 'qwen2', 'qwen2_5_omni', 'qwen2_5_vl', 'qwen2_vl'}
# transformers' classes for these models rotate the entire head, whatever `partial_rotary_factor` says.
WITHOUT_PARTIAL_ROPE = {
    'deepseek_v2',
    'deepseek_v3',
    'dots1',
    'ernie4_5',
    'ernie4_5_moe',
    'gpt_oss',
    'hy_v3',
    'llama',
    'llama4',
    'muse_glimmer',
    'olmoe',
    'qwen2',
    'qwen2_5_omni',
    'qwen2_5_vl',
    'qwen2_moe',
    'qwen2_vl',
    'qwen3',
    'qwen3_moe',
    'qwen3_omni_moe',
    'qwen3_vl',
    'qwen3_vl_moe',
}
_WITH_LATENT_ATTENTION = {'deepseek_v2', 'deepseek_v3', 'deepseek_v32', 'glm4_moe_lite', 'glm_moe_dsa'}

_LATENT_NORM_EPSILON = 1e-6  # fixed in transformers' latent attention
_NEGLIGIBLE_EPSILON = 1e-5  # the largest `rms_norm_eps` of a published model with latent attention
_NEGLIGIBLE_WEIGHT_SUM = 1e-6  # the softmax scores of a token's chosen experts add up to more than this
_QUICK_GELU_ALPHA = 1.702  # fixed in Megatron's activation for gpt-oss

_NO_REMEDY = 'No flag changes this. Train this model with `swift sft` or `swift rlhf`, which use transformers.'


class Difference(NamedTuple):
    key: str  # the key of the checkpoint's config
    message: str  # names the key, its value and its effect, and says what to do
    cause: str  # the keys and their values, such as `clip_qkv=0.5`


def find(config: Config, max_length: int | None) -> list[Difference]:
    """Return how Megatron's model differs from the one that `config.hf_config` describes.

    `config` is Megatron's built config. `max_length` is the most tokens that a sample can have, or None for no limit.
    """
    hf_config = getattr(config, 'hf_config', None)
    if hf_config is None:  # another backend than mcore-bridge has built the model
        return []
    text = described.text_config(hf_config)
    return [
        *_routing(config, text),
        *_layer_patterns(config, text),
        *_windows(config, text, max_length),
        *_llama4_attention(config, text, max_length),
        *attention(config, text),
        *biases(config, text),
        *_rope(config, text, max_length),
        *_activation(config, text),
        *fixed_constants(text),
        *_tied_embeddings(config),
    ]


def _difference(holder: HfConfig, keys: list[str], effect: str, remedy: str) -> Difference:
    """Word one difference. `holder` is the config or the dictionary that has `keys`. The first key is the cause."""
    stated = []
    for key in keys:
        value = holder.get(key) if isinstance(holder, dict) else getattr(holder, key, None)
        stated.append(f'no {key}' if value is None else f'{key}={json.dumps(value, default=str)}')
    cause = ' and '.join(stated)
    message = (
        f"Megatron trains another model than transformers loads, because the model's config has {cause}. "
        f'{effect} {remedy}'
    )
    return Difference(keys[0], message, cause)


def _is_on(patch_name: str) -> bool:
    return patch_named(patch_name).is_on()


def _remedy(patch_name: str, if_it_is_on: str) -> str:
    """Return the remedy for a difference that this patch usually removes."""
    if _is_on(patch_name):
        return if_it_is_on
    return f'The patch {patch_name} corrects this, but is off. `swift-guard patches` says why.'


def _indices(flags: list[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]


def _routing(config: Config, text: HfConfig) -> Iterator[Difference]:
    wanted = routing.of_checkpoint(config.hf_config)
    if wanted is None or not config.num_moe_experts:
        return
    built = routing.of_megatron(config)
    if _is_on('moe-routing'):
        built = routing.corrected(config) or built
    remedy = _remedy('moe-routing', "Make config.json and --megatron_extra_kwargs agree with the model's own routing.")

    if built.score_function != wanted.score_function:
        effect = (
            f"The model scores its experts with {wanted.score_function}, and Megatron's with {built.score_function}."
        )
        yield _difference(text, ['scoring_func'], effect, remedy)
        return  # the other differences follow from this one

    if wanted.has_bias and not built.has_bias:
        effect = "The routers' e_score_correction_bias is not loaded, used or saved, so tokens go to other experts."
        yield _difference(text, ['model_type'], effect, remedy)._replace(key='e_score_correction_bias')

    if built.experts_per_group_score != wanted.experts_per_group_score:
        keys = ['topk_group', 'n_group', 'num_experts_per_tok']
        if hasattr(text, 'topk_method'):
            keys.insert(0, 'topk_method')
        effect = (
            f'The model {routing.describe_groups(wanted)}, and Megatron {routing.describe_groups(built)}, so '
            'tokens go to other experts.'
        )
        yield _difference(text, keys, effect, remedy)

    if built.normalises != wanted.normalises:
        sides = ('The model', 'Megatron') if wanted.normalises else ('Megatron', 'the model')
        effect = f"{sides[0]} divides the chosen experts' weights by their sum, and {sides[1]} does not."
        yield _difference(text, ['norm_topk_prob'], effect, remedy)


def _layer_patterns(config: Config, text: HfConfig) -> Iterator[Difference]:
    """Compare which layers have experts, which have linear attention, and which skip RoPE."""
    remedy = _remedy('config-keys', 'Make the keys of config.json that describe these layers agree with each other.')

    with_experts = config.moe_layer_freq
    if isinstance(with_experts, int):
        with_experts = [index % with_experts == 0 for index in range(config.num_layers)]

    patterns = [
        (described.expert_layer_keys(text), 'have experts', described.expert_layers(text), with_experts),
        (
            ['layer_types'],
            'have linear attention',
            described.linear_attention_layers(text),
            getattr(config, 'linear_attention_freq', None),
        ),
        (['no_rope_layers'], 'skip RoPE', described.layers_without_rope(text), config.no_rope_freq),
    ]
    for keys, what, wanted, built in patterns:
        if wanted is not None and isinstance(built, list) and _indices(wanted) != _indices(built):
            effect = f'The layers that {what} are {_indices(wanted)} in the model, and {_indices(built)} in Megatron.'
            yield _difference(text, keys, effect, remedy)


def _windows(config: Config, text: HfConfig, max_length: int | None) -> Iterator[Difference]:
    if described.window_layers(text) is None or config.window_size:
        return
    window = text.sliding_window
    if described.exceeds(max_length, window):
        effect = f'Megatron attends to all earlier tokens, and not only to the last {window}.'
        remedy = (
            'The window cannot be applied with context parallelism or on an NPU. '
            f'Keep --max_length at {window} or below.'
        )
        yield _difference(text, ['sliding_window'], effect, _remedy('config-keys', remedy))


def _llama4_attention(config: Config, text: HfConfig, max_length: int | None) -> Iterator[Difference]:
    if described.family(text) != 'llama4':
        return
    if _is_on('llama4-attention') and llama4.has_complete_samples(config):
        return
    layers = range(text.num_hidden_layers)
    remedy = 'Pass --context_parallel_size 1, or keep --max_length at {} or below.'

    chunk_size = next(filter(None, (llama4.chunk_size(text, index) for index in layers)), None)
    if chunk_size and described.exceeds(max_length, chunk_size):
        effect = f'Megatron attends to all earlier tokens, and not only to those in the same chunk of {chunk_size}.'
        yield _difference(
            text, ['attention_chunk_size'], effect, _remedy('llama4-attention', remedy.format(chunk_size))
        )

    temperature = next(filter(None, (llama4.temperature(text, index) for index in layers)), None)
    if temperature and described.exceeds(max_length, temperature.floor_scale - 1):
        effect = f'Megatron does not scale up the queries from token {temperature.floor_scale} on.'
        yield _difference(
            text,
            ['attn_temperature_tuning', 'floor_scale'],
            effect,
            _remedy('llama4-attention', remedy.format(temperature.floor_scale - 1)),
        )


def attention(config: Config, text: HfConfig) -> Iterator[Difference]:
    """Find the keys about clipping, norms and rotation that Megatron's attention does not follow."""
    name = described.family(text)
    if name == 'olmoe' and text.clip_qkv is not None:
        yield _difference(text, ['clip_qkv'], 'Megatron does not clip the queries, keys and values.', _NO_REMEDY)
    if name in described.QK_NORM_KEYS and not config.qk_layernorm:
        key = described.QK_NORM_KEYS[name]
        effect = 'The norms of the queries and keys are not loaded, used or saved.'
        yield _difference(text, [key], effect, f'Set "{key}": true in config.json.')

    if name not in _WITH_LATENT_ATTENTION:
        return
    if not getattr(text, 'rope_interleave', True) and name in ('deepseek_v3', 'glm4_moe_lite'):
        effect = "Megatron's latent attention always rotates neighbouring pairs of channels, so positions are wrong."
        yield _difference(text, ['rope_interleave'], effect, _NO_REMEDY)
    if config.layernorm_epsilon > _NEGLIGIBLE_EPSILON:
        effect = f'Megatron also uses it in the norms of latent attention, where the model has {_LATENT_NORM_EPSILON}.'
        yield _difference(text, ['rms_norm_eps'], effect, _NO_REMEDY)


def biases(config: Config, text: HfConfig) -> Iterator[Difference]:
    """Find the biases of linear layers that the model has and that Megatron drops."""
    name = described.family(text)
    has_attention_bias = getattr(text, 'attention_bias', False)
    if name in _WITH_LATENT_ATTENTION and has_attention_bias:
        effect = "The biases of the attention's projections are not loaded, used or saved."
        yield _difference(text, ['attention_bias'], effect, _NO_REMEDY)
    if config.add_bias_linear:
        return

    if name in _OUTPUT_BIAS_WITH_ATTENTION_BIAS - _WITH_LATENT_ATTENTION and has_attention_bias:
        effect = 'The bias of o_proj is not loaded, used or saved. That does no harm only if the bias is 0.'
        yield _difference(text, ['attention_bias'], effect, _NO_REMEDY)
    if name in ('ernie4_5', 'ernie4_5_moe') and text.use_bias:
        effect = 'Only the biases of q_proj, k_proj and v_proj are loaded, used and saved, and the others are dropped.'
        yield _difference(text, ['use_bias'], effect, _NO_REMEDY)
    if name in _ALWAYS_WITH_QKV_BIAS and not config.add_qkv_bias:
        effect = 'transformers ignores this key, and Megatron drops the biases of q_proj, k_proj and v_proj.'
        yield _difference(text, ['attention_bias'], effect, 'Remove the key from config.json.')


def _rope(config: Config, text: HfConfig, max_length: int | None) -> Iterator[Difference]:
    name = described.family(text)
    parameters = described.rope_parameters(text)

    theta = getattr(text, 'rope_theta', None)
    if isinstance(theta, float) and theta != config.rotary_base and int(theta) == config.rotary_base:
        effect = f'Megatron uses {config.rotary_base}, so the RoPE frequencies differ.'
        yield _difference(text, ['rope_theta'], effect, _remedy('config-keys', _NO_REMEDY))

    factor = config.partial_rotary_factor
    if name in WITHOUT_PARTIAL_ROPE and factor not in (None, 1):
        effect = 'transformers ignores this key for this model type, and Megatron rotates only that part of each head.'
        stated = {'partial_rotary_factor': factor}
        yield _difference(stated, ['partial_rotary_factor'], effect, 'Remove the key from config.json.')
    elif name and parameters.get('partial_rotary_factor') not in (None, factor):
        effect = f'Megatron uses {factor}, from the top of the config, and so rotates other channels.'
        yield _difference(parameters, ['partial_rotary_factor'], effect, _remedy('config-keys', _NO_REMEDY))

    if name == 'llama4' and config.qk_l2_norm and config.attention_scaling != 1:
        effect = (
            f'Megatron scales the queries and keys by {config.attention_scaling:.3g} after their norm. In the model, '
            'the norm comes last and removes that factor.'
        )
        yield _difference(parameters, ['rope_type'], effect, _remedy('llama4-attention', _NO_REMEDY))

    original_length = parameters.get('original_max_position_embeddings')
    if name and parameters.get('rope_type') == 'longrope' and original_length:
        built_length = config.original_max_position_embeddings or config.max_position_embeddings
        if built_length != original_length and described.exceeds(max_length, min(built_length, original_length)):
            effect = f'Megatron changes to the long RoPE factors only after {built_length} tokens.'
            remedy = _remedy('config-keys', 'Give the key the same value everywhere in config.json.')
            yield _difference(parameters, ['original_max_position_embeddings'], effect, remedy)

    if name in described.WITH_INTERLEAVED_MROPE and config.mrope_section and not config.mrope_interleaved:
        effect = 'The model always interleaves its three position axes, and Megatron does not, so images differ.'
        yield _difference(parameters, ['mrope_interleaved'], effect, 'Set "mrope_interleaved": true in config.json.')


def _activation(config: Config, text: HfConfig) -> Iterator[Difference]:
    from transformers.activations import ACT2FN

    if described.family(text) == 'gpt_oss':
        limit = getattr(text, 'swiglu_limit', None)
        if limit is not None and limit != config.activation_func_clamp_value:
            effect = f"Megatron limits the experts' activations to {config.activation_func_clamp_value}."
            yield _difference(text, ['swiglu_limit'], effect, _remedy('config-keys', _NO_REMEDY))

    key = described.activation_key(text)
    if key is None or getattr(text, key) not in ACT2FN:
        return
    # The functions are compared by their values, because transformers has several names and classes for each.
    inputs = torch.linspace(-3, 3, 13, dtype=torch.float32, device='cpu')
    wanted = ACT2FN[getattr(text, key)](inputs.clone())
    if not torch.allclose(config.activation_func(inputs.clone()), wanted, atol=1e-5):
        built_name = getattr(config.activation_func, '__name__', 'another function')
        effect = f"Megatron's MLPs use {built_name} as their activation."
        yield _difference(text, [key], effect, _remedy('config-keys', _NO_REMEDY))


def fixed_constants(text: HfConfig) -> Iterator[Difference]:
    """Find the keys that change a number for which Megatron has no setting."""
    name = described.family(text)
    if name == 'ernie4_5_moe' and text.moe_norm_min > _NEGLIGIBLE_WEIGHT_SUM:
        effect = "Megatron sets no lower limit on the sum by which it divides the experts' weights."
        yield _difference(text, ['moe_norm_min'], effect, _NO_REMEDY)
    if name == 'gpt_oss' and getattr(text, 'swiglu_alpha', _QUICK_GELU_ALPHA) != _QUICK_GELU_ALPHA:
        effect = f"Megatron's activation always uses {_QUICK_GELU_ALPHA}."
        yield _difference(text, ['swiglu_alpha'], effect, _NO_REMEDY)


def _tied_embeddings(config: Config) -> Iterator[Difference]:
    is_tied = described.is_tied_by_outer_config(config.hf_config)
    if is_tied == config.untie_embeddings_and_output_weights:
        action = 'trains a separate lm_head' if is_tied else 'uses the embedding as lm_head'
        effect = f'Megatron follows the opposite value in text_config, and {action}.'
        stated = {'tie_word_embeddings': is_tied}
        yield _difference(stated, ['tie_word_embeddings'], effect, 'Give the key the same value in both places.')
