"""Find the keys of a config.json that unpatched ms-swift does not follow.

config_differences.py compares a config with the model that Megatron has built. An audit has no such model, so the
functions here go by what mcore-bridge is known to make of each key.
"""

from collections.abc import Iterator
from types import SimpleNamespace

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.unknown import Unknown
from swift_guard.models import config_differences, described, llama4
from swift_guard.models.described import HfConfig
from swift_guard.models.evidence import jobs, stated_config
from swift_guard.models.evidence.jobs import Answer

_WINDOWS_THAT_UPSTREAM_APPLIES = ('gpt_oss', 'muse_glimmer')
_SILU_NAMES = ('silu', 'swish')
_UPSTREAM_SWIGLU_LIMIT = 7  # for gpt-oss
_UPSTREAM_NO_ROPE_INTERVAL = 4  # layers, for Llama 4


def _trained(job: JobFacts) -> HfConfig | None:
    """Return the language model's config, or None for a job in which mcore-bridge computes no loss."""
    if job.is_export or not jobs.uses_bridge(job):
        return None
    return stated_config.of_job(job)


def can_use_windows(job: JobFacts) -> bool:
    """Return whether config-keys can apply a sliding window. Only a run with swift-guard records an NPU."""
    return job.cp == 1 and not job.record.get('versions', {}).get('torch-npu')


def windows(job: JobFacts) -> Answer:
    """Return the evidence that a sample can be longer than a sliding window that Megatron ignores."""
    text = _trained(job)
    if text is None or described.family(text) in _WINDOWS_THAT_UPSTREAM_APPLIES:
        return None
    layers = described.window_layers(text)
    if not layers or jobs.overrides(job, 'window_size'):
        return None
    evidence = f'The config has sliding_window={text.sliding_window} in {sum(layers)} of its {len(layers)} layers.'
    return jobs.with_long_samples(job, text.sliding_window, evidence)


def llama4_long_samples(job: JobFacts) -> Answer:
    """Return the evidence that a sample can reach Llama 4's second chunk, or its attention temperature."""
    if not jobs.has_model(job, 'llama4'):
        return None
    try:
        text = stated_config.of_job(job)
    except Unknown:
        text = stated_config.of_json({'model_type': 'llama4'})  # the published models have the default values

    # Token number `floor_scale` is the first with a temperature, but as a sample's last token it predicts nothing.
    limits = {}
    for index in range(text.num_hidden_layers):
        if llama4.chunk_size(text, index):
            limits['attention_chunk_size'] = text.attention_chunk_size
        if llama4.temperature(text, index):
            limits['floor_scale'] = text.floor_scale
    if not limits:
        return None
    stated = ' and '.join(f'{key}={value}' for key, value in sorted(limits.items()))
    return jobs.with_long_samples(job, min(limits.values()), f'This Llama 4 has {stated}.')


def llama4_scaled_scores(job: JobFacts) -> str | None:
    """Return the evidence that Llama 4's RoPE scales the queries and keys that its norm would scale back."""
    if job.is_export or not jobs.has_model(job, 'llama4'):
        return None
    text = stated_config.of_job(job)
    parameters = described.rope_parameters(text)
    rope_type = _rope_type(text)
    if rope_type not in ('yarn', 'longrope') or not text.use_qk_norm:
        return None

    if parameters.get('attention_factor') is not None:
        is_scaled = parameters['attention_factor'] != 1
    elif parameters.get('mscale') and parameters['mscale'] == parameters.get('mscale_all_dim'):
        is_scaled = False  # the factor is the ratio of these two
    else:
        is_scaled = parameters.get('factor') != 1
    if not is_scaled:
        return None
    return f'This Llama 4 has use_qk_norm=true and the RoPE type {rope_type}.'


def _rope_type(text: HfConfig) -> object:
    parameters = described.rope_parameters(text)
    return parameters.get('rope_type') or parameters.get('type')


def _other_activation(text: HfConfig) -> str | None:
    """Return the key that names another activation than SiLU, in a model for which mcore-bridge ignores it."""
    family = text.model_type.removesuffix('_text')
    key = described.activation_key(text)
    if key is None or family not in described.COMPARED_FAMILIES or family == 'gpt_oss':
        return None
    return None if getattr(text, key) in _SILU_NAMES else key


def _patch_follows_activation(text: HfConfig, key: str) -> bool:
    """Return whether config-keys gives Megatron this activation. missed_keys.py says why some models are left out."""
    family = described.family(text)
    if family is None or family in described.WITH_LINEAR_ATTENTION or getattr(text, 'mlp_bias', False):
        return False
    return getattr(text, key) in described.FOLLOWED_ACTIVATIONS


def activation(job: JobFacts) -> str | None:
    """Return the evidence that Megatron ignores an activation or a limit that config-keys would give it."""
    text = _trained(job)
    if text is None:
        return None
    if described.family(text) == 'gpt_oss':
        limit = getattr(text, 'swiglu_limit', None)
        built_limit = jobs.overrides(job, 'activation_func_clamp_value') or _UPSTREAM_SWIGLU_LIMIT
        if limit not in (None, built_limit):
            return f'The config has swiglu_limit={limit!s:.40}.'
    key = _other_activation(text)
    if key and _patch_follows_activation(text, key):
        return f'The config has {key}="{getattr(text, key)}".'
    return None


def qk_norm(job: JobFacts) -> str | None:
    """Return the evidence that Megatron leaves out the norms of the queries and keys, because a key is missing."""
    if not jobs.has_model(job, *described.QK_NORM_KEYS):
        return None
    text = stated_config.of_job(job)
    if described.family(text) is None or _built(job, text).qk_layernorm is not None:
        return None
    return f'The config of this {text.model_type} has no {described.QK_NORM_KEYS[job.model.family]}.'


def no_rope_layers(job: JobFacts) -> str | None:
    """Return the evidence that Llama 4 skips RoPE in other layers than Megatron does."""
    if job.is_export or not jobs.has_model(job, 'llama4') or jobs.overrides(job, 'no_rope_freq'):
        return None
    without_rope = described.layers_without_rope(stated_config.of_job(job)) or []
    numbers = [index + 1 for index, skips in enumerate(without_rope) if skips]
    if numbers == list(range(_UPSTREAM_NO_ROPE_INTERVAL, len(without_rope) + 1, _UPSTREAM_NO_ROPE_INTERVAL)):
        return None
    return f'The layers without RoPE are {numbers!s:.100} in the config, counted from 1.'


def rotary_factor(job: JobFacts) -> str | None:
    """Return the evidence that Megatron takes `partial_rotary_factor` from another place than transformers does."""
    text = _trained(job)
    if text is None or described.family(text) in (None, *config_differences.WITHOUT_PARTIAL_ROPE):
        return None
    wanted = described.rope_parameters(text).get('partial_rotary_factor')
    built = _built(job, text).partial_rotary_factor
    if wanted in (None, built):
        return None
    return f'The RoPE parameters have partial_rotary_factor={wanted!s:.40}, and Megatron uses {built!s:.40}.'


def longrope(job: JobFacts) -> Answer:
    """Return the evidence that Megatron changes to LongRoPE's long factors at another length than transformers."""
    text = _trained(job)
    if text is None or described.family(text) is None or _rope_type(text) != 'longrope':
        return None
    key = 'original_max_position_embeddings'
    length = described.rope_parameters(text).get(key)
    if not length or getattr(text, key, None) or jobs.overrides(job, key):
        return None
    if length == getattr(text, 'max_position_embeddings', None):
        return None
    return jobs.with_long_samples(job, length, f'The config has {key}={length} only in its RoPE parameters.')


def mrope(job: JobFacts) -> Answer:
    """Return the evidence that Megatron does not interleave the position axes, because a key is missing."""
    if job.is_export or not job.model.is_multimodal:
        return None
    text = _trained(job)
    if text is None or not _needs_interleaving(job, text):
        return None
    if {'mrope_interleaved', 'interleaved'} & described.rope_parameters(text).keys():
        return None
    return jobs.with_media(job, 'The RoPE parameters have mrope_section and no mrope_interleaved.')


def _needs_interleaving(job: JobFacts, text: HfConfig) -> bool:
    """Return whether the model interleaves its position axes, and unpatched Megatron does not."""
    parameters = described.rope_parameters(text)
    if described.family(text) not in described.WITH_INTERLEAVED_MROPE or 'mrope_section' not in parameters:
        return False
    stated = parameters.get('mrope_interleaved') or parameters.get('interleaved')
    return not stated and not jobs.overrides(job, 'mrope_interleaved')


def _built(job: JobFacts, text: HfConfig) -> SimpleNamespace:
    """Return a few values of the config that unpatched ms-swift builds. A value that no key gives is None."""

    def first_stated(*keys: str) -> object:
        return next((getattr(text, key) for key in keys if getattr(text, key, None) is not None), None)

    values = {
        'qk_layernorm': first_stated('use_qk_norm', 'qk_norm'),
        'layernorm_epsilon': first_stated('rms_norm_eps') or 0,
        'add_bias_linear': first_stated('mlp_bias'),
        'add_qkv_bias': first_stated('attention_bias', 'qkv_bias') is not False,
        'partial_rotary_factor': first_stated('partial_rotary_factor'),
    }
    if values['partial_rotary_factor'] is None:
        values['partial_rotary_factor'] = described.rope_parameters(text).get('partial_rotary_factor')
    for key in values:
        if jobs.overrides(job, key) is not None:
            values[key] = jobs.overrides(job, key)
    return SimpleNamespace(**values)


def biases(job: JobFacts) -> str | None:
    """Return the evidence that Megatron drops biases of linear layers. An export drops them too."""
    if not jobs.uses_bridge(job):
        return None
    text = stated_config.of_job(job)
    differences = config_differences.biases(_built(job, text), text)
    return ' '.join(f'The config has {difference.cause}.' for difference in differences) or None


def without_a_fix(job: JobFacts) -> str | None:
    """Return the evidence for the other keys that Megatron does not follow, even with all patches."""
    text = _trained(job)
    if text is None:
        return None
    causes = list(_causes_without_a_fix(job, text))
    if not causes:
        return None
    return f'The config has {", and ".join(causes):.400}.'


def _causes_without_a_fix(job: JobFacts, text: HfConfig) -> Iterator[str]:
    """Yield each key with its value."""
    family = described.family(text)
    built = _built(job, text)
    if built.qk_layernorm is None:  # config-keys declares the missing key
        built.qk_layernorm = True
    for difference in [*config_differences.attention(built, text), *config_differences.fixed_constants(text)]:
        yield difference.cause

    key = _other_activation(text)
    if key and not _patch_follows_activation(text, key):
        yield f'{key}="{getattr(text, key)}"'
    if family == 'deepseek_v2' and text.norm_topk_prob and not jobs.overrides(job, 'moe_router_pre_softmax'):
        yield 'norm_topk_prob=true, which transformers ignores'
    if family in config_differences.WITHOUT_PARTIAL_ROPE and built.partial_rotary_factor not in (None, 1):
        yield f'partial_rotary_factor={built.partial_rotary_factor}, which transformers ignores'
    states_interleaving = {'mrope_interleaved', 'interleaved'} & described.rope_parameters(text).keys()
    if states_interleaving and _needs_interleaving(job, text) and not job['language_model_only']:
        yield 'mrope_interleaved=false, which transformers ignores'
