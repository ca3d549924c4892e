"""Reduce the sizes of a language model's config: the hidden size, the MLPs, the heads and the vocabulary.

For the portable backend, any small size will do. Native kernels have limits, which the constants below describe. No
size is ever increased, as the real size must suit the real job's kernels. Start reading at `reduce`.
"""

import math
from collections.abc import Iterator

from swift_guard.preflight.job import ETP, TP, Job
from swift_guard.upstream import Json

HIDDEN_SIZE = 64  # or the next multiple of it that the heads and TP divide
VOCABULARY_SIZE = 512
ROPE_KEYS = ('rope_parameters', 'rope_scaling')  # the new and the old name in transformers

# Each rank's part of a matrix must consist of complete tiles. FP8 and FP4 scale blocks of up to 128 values.
_TILE_SIZE = 16
_QUANTISED_TILE_SIZE = 128
# Between nodes, DeepEP asserts that the hidden size is a multiple of this.
_DEEPEP_HIDDEN_MULTIPLE = 512
# Where the heads decide the hidden size, they are halved to stay below this. See `_native_head_size`.
_MAX_NATIVE_HIDDEN_SIZE = 4096
_MIN_NATIVE_HEAD_SIZE = 64  # the smallest size for which FlashAttention 3 has a kernel of its own

_SMALL_HEAD_SIZE = 16
_MIN_ROTARY_SIZE = 8  # four frequencies, which is enough for the three sections of a multimodal rotary embedding
# The small sizes of the heads of linear attention and of multi-latent attention.
_SMALL_HEAD_SIZES = {
    'linear_key_head_dim': 8,
    'linear_value_head_dim': 8,
    'qk_rope_head_dim': 8,
    'qk_nope_head_dim': 16,
    'v_head_dim': 16,
    'q_lora_rank': 16,
    'kv_lora_rank': 16,
}
# Qwen3.8-Flash-Next looks n-grams up in a table that takes 95 GiB. These are its rows per head, and its saved parts.
_NGRAM_TABLE_SIZES = {'ngram_vocab_size_base': 64, 'split_ngram_parts': 4}


def reduce(text_config: Json, job: Job, *, is_multimodal: bool, native_kernels: bool) -> None:
    """Reduce the sizes in this config. With native kernels, the heads keep their real size where they can."""
    heads_decide_width = _heads_decide_width(text_config, is_multimodal)
    mlp_shards = math.lcm(job[TP], job[ETP])
    # Megatron adds rows to a vocabulary that TP does not divide. In so small a vocabulary, they would change the loss.
    vocabulary_size = math.ceil(VOCABULARY_SIZE / job[TP]) * job[TP]
    new_sizes = {'vocab_size': vocabulary_size, 'hidden_size': _hidden_size(text_config, job, native_kernels)}

    if native_kernels:
        tile_size = _TILE_SIZE
        if job['fp8_format'] or job['fp4_format']:
            tile_size = _QUANTISED_TILE_SIZE
        expert_mlp_size = tile_size * mlp_shards
        head_size = _native_head_size(text_config, heads_decide_width)
        if not text_config.get('index_topk'):  # the kernels of sparse attention work on the latent vectors themselves
            new_sizes['q_lora_rank'] = tile_size * job[TP]
            new_sizes['kv_lora_rank'] = tile_size * job[TP]
    else:
        expert_mlp_size = math.lcm(_TILE_SIZE, mlp_shards)
        head_size = _portable_head_size(text_config)
        new_sizes.update(_SMALL_HEAD_SIZES)

    _set_head_size(text_config, head_size)
    if heads_decide_width:
        new_sizes['hidden_size'] = text_config['num_attention_heads'] * head_size
    for key in text_config:
        if 'intermediate_size' in key:
            new_sizes[key] = expert_mlp_size if 'moe' in key else 2 * expert_mlp_size

    if text_config.get('ple_layer_ids'):
        new_sizes.update(_NGRAM_TABLE_SIZES)

    for key, size in new_sizes.items():
        _limit(text_config, key, size)
    if text_config.get('qk_head_dim') and _has_latent_attention(text_config):
        text_config['qk_head_dim'] = text_config['qk_nope_head_dim'] + text_config['qk_rope_head_dim']


def rope_configs(config: Json) -> Iterator[Json]:
    """Yield the config's settings of the rotary embedding. Some models have settings for each kind of layer."""
    for key in ROPE_KEYS:
        rope_config = config.get(key)
        if isinstance(rope_config, dict):
            yield rope_config
            yield from (value for value in rope_config.values() if isinstance(value, dict))


def _limit(config: Json, key: str, size: int) -> None:
    """Reduce a size, or each size in a list, to at most `size`. A key that is missing or null stays so."""
    value = config.get(key)
    if isinstance(value, list):
        config[key] = [min(entry, size) for entry in value]
    elif isinstance(value, int):
        config[key] = min(value, size)


def _has_latent_attention(text_config: Json) -> bool:
    return bool(text_config.get('qk_rope_head_dim') and text_config.get('qk_nope_head_dim'))


def _heads_decide_width(text_config: Json, is_multimodal: bool) -> bool:
    """Return whether the hidden size must equal the number of heads times the head size.

    That is so where transformers would ignore a `head_dim` that we add: in its older multimodal models, in the query
    norm of OLMoE, and possibly in a publisher's own code.
    """
    if text_config.get('head_dim') or _has_latent_attention(text_config):
        return False
    return is_multimodal or text_config.get('model_type') == 'olmoe' or bool(text_config.get('auto_map'))


def _hidden_size(text_config: Json, job: Job, native_kernels: bool) -> int:
    """Return the smallest hidden size that the layout, the config and the kernels accept."""
    divisors = [HIDDEN_SIZE, job[TP]]
    heads = text_config['num_attention_heads']
    if text_config['hidden_size'] % heads == 0:  # some configs insist that the heads divide the hidden size
        divisors.append(heads)
    if native_kernels:
        divisors.append(_QUANTISED_TILE_SIZE)
        if job['moe_enable_deepep'] or job['moe_token_dispatcher_type'] == 'flex':
            divisors.append(_DEEPEP_HIDDEN_MULTIPLE)
    return math.lcm(*divisors)


def _real_head_size(text_config: Json) -> int:
    """Return the value that `head_dim` has or would have. In multi-latent attention, that is only the rotated part."""
    if _has_latent_attention(text_config):
        return text_config['qk_rope_head_dim']
    return text_config.get('head_dim') or text_config['hidden_size'] // text_config['num_attention_heads']


def _native_head_size(text_config: Json, heads_decide_width: bool) -> int:
    """Return the real head size, so that the job's own attention kernel runs, unless that keeps the model too wide."""
    real_size = _real_head_size(text_config)
    if not heads_decide_width or text_config['hidden_size'] <= _MAX_NATIVE_HIDDEN_SIZE:
        return real_size
    narrow_hidden_size = text_config['num_attention_heads'] * _MIN_NATIVE_HEAD_SIZE
    if narrow_hidden_size % _DEEPEP_HIDDEN_MULTIPLE != 0:
        return real_size
    return min(real_size, _MIN_NATIVE_HEAD_SIZE)


def _portable_head_size(text_config: Json) -> int:
    """Return a small head size that leaves enough dimensions for the rotary embedding."""
    if _has_latent_attention(text_config):
        small_size = _SMALL_HEAD_SIZES['qk_rope_head_dim']
    else:
        small_size = max(_SMALL_HEAD_SIZE, round(_MIN_ROTARY_SIZE / _rotary_fraction(text_config)))
    return min(_real_head_size(text_config), small_size)


def _rotary_fraction(text_config: Json) -> float:
    """Return the fraction of a head's dimensions that the rotary embedding rotates."""
    for part in (*rope_configs(text_config), text_config):
        if part.get('partial_rotary_factor'):
            return part['partial_rotary_factor']
    if text_config.get('rotary_dim'):  # MiniMax-M2
        return text_config['rotary_dim'] / _real_head_size(text_config)
    return 1


def _set_head_size(text_config: Json, head_size: int) -> None:
    """Set `head_dim`, and adjust the settings of the rotary embedding that depend on it."""
    is_unchanged = head_size == _real_head_size(text_config)
    rotary_size = int(head_size * _rotary_fraction(text_config))
    text_config['head_dim'] = head_size
    if is_unchanged:
        return

    _limit(text_config, 'rotary_dim', rotary_size)
    frequencies = rotary_size // 2
    for rope_config in rope_configs(text_config):
        if rope_config.get('mrope_section'):
            rope_config['mrope_section'] = _scaled_sections(rope_config['mrope_section'], frequencies)
        for key in ('short_factor', 'long_factor'):  # LongRoPE has one factor for each frequency
            factors = rope_config.get(key)
            if factors:
                rope_config[key] = [factors[index * len(factors) // frequencies] for index in range(frequencies)]


def _scaled_sections(sections: list[int], frequencies: int) -> list[int]:
    """Divide the frequencies among time, height and width, in about the real proportions."""
    later_sections = [max(1, section * frequencies // sum(sections)) for section in sections[1:]]
    return [frequencies - sum(later_sections), *later_sections]
