"""Turn a config.json into an object that described.py and routing.py can read, without transformers.

A config.json may leave out any key that has its default value. The tables here repeat transformers' defaults for the
keys that decide a wrong result. tests/models/test_stated_config.py checks them against transformers.
"""

from types import SimpleNamespace

from swift_guard.audit.facts import JobFacts
from swift_guard.audit.unknown import Unknown
from swift_guard.models import described
from swift_guard.models.described import HfConfig
from swift_guard.upstream import NESTED_CONFIGS, Json

_MAX_LAYERS = 10_000  # a larger number is damaged, and lists of that length would take too long

# The keys that described.py and routing.py read from every family that has them.
_ABSENT = {
    'num_hidden_layers': 0,
    'sliding_window': None,
    'clip_qkv': None,
    'use_bias': False,
    'moe_norm_min': 1e-12,
    'norm_topk_prob': False,
    'num_experts_per_tok': None,
}
_QWEN_WINDOWS = {'use_sliding_window': False, 'sliding_window': 4096, 'max_window_layers': 28}
_QWEN_VL_WINDOWS = {**_QWEN_WINDOWS, 'max_window_layers': 80}
_DEEPSEEK_ROUTER = {'n_group': 8, 'topk_group': 4, 'num_experts_per_tok': 8, 'norm_topk_prob': True}
_GLM_ROUTER = {**_DEEPSEEK_ROUTER, 'n_group': 1, 'topk_group': 1}
# A family -> the defaults of its language model's config.
DEFAULTS: dict[str, Json] = {
    'deepseek_v2': {'topk_method': 'greedy'},
    'deepseek_v3': _DEEPSEEK_ROUTER,
    'deepseek_v32': _DEEPSEEK_ROUTER,
    'dots1': {'sliding_window': 4096, 'max_window_layers': 62},
    'glm4': {'partial_rotary_factor': 0.5},
    'glm4_moe': {**_GLM_ROUTER, 'partial_rotary_factor': 0.5},
    'glm4_moe_lite': {**_GLM_ROUTER, 'num_experts_per_tok': 4},
    'glm4v_moe': {**_GLM_ROUTER, 'partial_rotary_factor': 0.5},
    'glm_moe_dsa': _GLM_ROUTER,
    'llama4': {
        'num_hidden_layers': 48,
        'use_qk_norm': True,
        'no_rope_layer_interval': 4,
        'attention_chunk_size': 8192,
        'attn_temperature_tuning': True,
        'floor_scale': 8192,
        'attn_scale': 0.1,
    },
    'qwen2': _QWEN_WINDOWS,
    'qwen2_5_omni': {**_QWEN_WINDOWS, 'sliding_window': 32768},
    'qwen2_5_vl': _QWEN_VL_WINDOWS,
    'qwen2_moe': _QWEN_WINDOWS,
    'qwen2_vl': _QWEN_VL_WINDOWS,
    'qwen3': _QWEN_WINDOWS,
    'qwen3_5': {'partial_rotary_factor': 0.25},
    'qwen3_5_moe': {'partial_rotary_factor': 0.25},
    'qwen3_moe': {'use_sliding_window': False, 'sliding_window': 4096},
    'qwen3_next': {'partial_rotary_factor': 0.25, 'norm_topk_prob': True},
}


def of_job(job: JobFacts) -> HfConfig:
    """Return the config of the job's language model, with the job's --rope_scaling. Raise `Unknown` without one."""
    text = of_json(job.model.config)
    if isinstance(job['rope_scaling'], dict):
        parameters = described.rope_parameters(text)
        kept = {key: value for key, value in parameters.items() if key not in ('type', 'rope_type')}
        text.rope_parameters = {**kept, **job['rope_scaling']}
    return text


def of_json(config: Json) -> HfConfig:
    """Return the config of the language model in a config.json."""
    has_own_code = 'AutoConfig' in (config.get('auto_map') or {})
    model_type = config.get('model_type')
    for name in NESTED_CONFIGS:
        if isinstance(config.get(name), dict):
            config = config[name]
            if name == 'llm_config':  # InternVL's and Ovis's own code wraps a language model of transformers
                has_own_code = False

    # Only one level is wanted, so a nested key that is null or damaged must not lead any further.
    stated = {key: value for key, value in config.items() if key not in NESTED_CONFIGS}
    stated['model_type'] = str(config.get('model_type') or model_type)
    if has_own_code:
        return SimpleNamespace(**stated)

    family = stated['model_type'].removesuffix('_text')
    text = described.StatedConfig(**{**_ABSENT, **DEFAULTS.get(family, {}), **stated})
    if text.num_hidden_layers > _MAX_LAYERS:
        raise Unknown("the model's config.json has an impossible num_hidden_layers")
    _derive_layer_patterns(text, family)
    return text


def _derive_layer_patterns(text: HfConfig, family: str) -> None:
    """Add the lists with one entry per layer, where the config leaves them to its class."""
    indices = range(text.num_hidden_layers)
    if family == 'llama4' and not getattr(text, 'no_rope_layers', None):
        text.no_rope_layers = [int((index + 1) % text.no_rope_layer_interval != 0) for index in indices]
    if getattr(text, 'layer_types', None):
        return

    if family == 'llama4':
        text.layer_types = _layer_types('chunked_attention', text.no_rope_layers)
    elif getattr(text, 'max_window_layers', None) is None:
        return
    elif family == 'qwen2_moe':
        has_window = [index % 2 == 0 and index < text.max_window_layers for index in indices]
        text.layer_types = _layer_types('sliding_attention', has_window)
    else:
        text.layer_types = _layer_types('sliding_attention', [index >= text.max_window_layers for index in indices])


def _layer_types(layer_type: str, has_that_type: list[bool]) -> list[str]:
    return [layer_type if flag else 'full_attention' for flag in has_that_type]
