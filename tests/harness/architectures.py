"""A folder for each architecture that mcore-bridge knows: a config of a real size, a byte-level tokenizer, no weights.

The sizes are transformers' defaults, with what a published config adds to them.
"""

import json
from pathlib import Path

from tests.harness import tiny_models

# Upstream's Qwen templates have these ids in their code.
_QWEN_IDS = {
    '<|endoftext|>': 0,
    '<|im_start|>': 1,
    '<|im_end|>': 2,
    '<|AUDIO|>': 3,
    '<|audio_bos|>': 4,
    '<|audio_eos|>': 5,
    '<|image|>': 6,  # GLM's template looks for these two by name
    '<|video|>': 7,
    '<|vision_start|>': 9,
    '<|vision_end|>': 10,
    '<|image_pad|>': 12,
    '<|video_pad|>': 13,
}
_FIRST_QWEN_ID = 151643
_ROLES = {
    'image_token': '<|image_pad|>',
    'video_token': '<|video_pad|>',
    'audio_token': '<|AUDIO|>',
    **dict.fromkeys(('vision_bos_token', 'start_image_token', 'image_start_token', 'boi_token'), '<|vision_start|>'),
    **dict.fromkeys(('vision_eos_token', 'end_image_token', 'image_end_token', 'eoi_token'), '<|vision_end|>'),
    **dict.fromkeys(('slice_start_token', 'image_id_start_token'), '<|vision_start|>'),
    **dict.fromkeys(('slice_end_token', 'image_id_end_token'), '<|vision_end|>'),
    **dict.fromkeys(('audio_bos_token', 'boa_token'), '<|audio_bos|>'),
    **dict.fromkeys(('audio_eos_token', 'eoa_token'), '<|audio_eos|>'),
    'context_image_token': '<|image_pad|>',
    'glm_image_token': '<|image|>',
    'glm_video_token': '<|video|>',
}

# The tokens that a model's template knows under another name than Qwen's.
_GLM_NAMES = {'<|image_pad|>': '<|image|>', '<|image|>': '<|image_pad|>'}
_GLM_NAMES.update({'<|video_pad|>': '<|video|>', '<|video|>': '<|video_pad|>'})
_OTHER_NAMES = {
    'glm4v': _GLM_NAMES,
    'glm4v_moe': _GLM_NAMES,
    'internvl': {'<|image_pad|>': '<IMG_CONTEXT>', '<|vision_start|>': '<img>', '<|vision_end|>': '</img>'},
    'llama4': {'<|image_pad|>': '<|patch|>'},
    'muse_glimmer': {'<|image_pad|>': '<|patch|>'},
    'qwen2_5_omni': {
        '<|image_pad|>': '<|IMAGE|>',
        '<|video_pad|>': '<|VIDEO|>',
        '<|vision_start|>': '<|vision_bos|>',
        '<|vision_end|>': '<|vision_eos|>',
    },
}


def _rope(sections, **others):
    return {'rope_parameters': {'rope_type': 'default', 'rope_theta': 1e6, 'mrope_section': sections, **others}}


def dense(layers, hidden, ffn, heads, groups, vocab=151936, **others):
    """Return the config values of a dense decoder."""
    return {
        'num_hidden_layers': layers,
        'hidden_size': hidden,
        'intermediate_size': ffn,
        'num_attention_heads': heads,
        'num_key_value_heads': groups,
        'vocab_size': vocab,
        'max_position_embeddings': 32768,
        'tie_word_embeddings': False,
        **others,
    }


def experts(count, chosen, ffn, **others):
    """Return the config values of an MoE with `count` experts, of which each token uses `chosen`."""
    return {'num_experts': count, 'num_experts_per_tok': chosen, 'moe_intermediate_size': ffn, **others}


QWEN2_7B = dense(28, 3584, 18944, 28, 4, 152064)
QWEN3_8B = dense(36, 4096, 12288, 32, 8, head_dim=128)
QWEN3_30B = dense(48, 2048, 6144, 32, 4, head_dim=128, **experts(128, 8, 768, norm_topk_prob=True))
QWEN3_VL_ROPE = _rope([24, 20, 20], mrope_interleaved=True)
QWEN3_5 = {
    'full_attention_interval': 4,
    'mtp_num_hidden_layers': 1,
    **_rope([11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25),
}
_QWEN2_VL_TEXT = {**QWEN2_7B, **_rope([16, 24, 24])}
_QWEN2_5_TOWER = {'hidden_size': 1280, 'intermediate_size': 3420, 'out_hidden_size': 3584}
_GLM_AIR = {'head_dim': 128, 'attention_bias': True, 'num_nextn_predict_layers': 1, 'moe_intermediate_size': 1408}
_GLM_ROPE = _rope([8, 12, 12], partial_rotary_factor=0.5)
_V3 = {'scoring_func': 'sigmoid'}
_OLD_EXPERTS = {'num_experts_per_tok': 6, 'moe_intermediate_size': 1408, 'first_k_dense_replace': 1}
_OLD_EXPERTS.update(n_routed_experts=64, n_shared_experts=2, norm_topk_prob=False)
_OMNI_IDS = {'vision_start_token_id': 151652, 'image_token_id': 151655, 'video_token_id': 151656}

CONFIGS = {
    'qwen2': QWEN2_7B,
    'qwen3': QWEN3_8B,
    'qwen3_moe': QWEN3_30B,
    'qwen3_next': {'full_attention_interval': 4},
    'deepseek_v2': {**dense(27, 2048, 10944, 16, 16, 102400), **_OLD_EXPERTS, 'q_lora_rank': None},
    'deepseek_v3': _V3,
    'deepseek_v32': _V3,
    'dots1': {**dense(62, 4096, 10944, 32, 32, 152064), **_OLD_EXPERTS, 'norm_topk_prob': True},
    'glm4_moe': _GLM_AIR,
    'glm4v': {'text_config': _GLM_ROPE},
    'glm4v_moe': {'text_config': {**_GLM_AIR, **_GLM_ROPE}},
    'internvl': {'text_config': {'model_type': 'qwen3', **QWEN3_8B}},
    'kimi_k25': {'text_config': {'model_type': 'deepseek_v3', **_V3}},
    'llama4': {'vision_config': {'image_size': 336, 'hidden_size': 1408, 'vision_output_dim': 4096}},
    'minicpmv4_6': {
        'text_config': {'model_type': 'qwen3_5_text', 'full_attention_interval': 4},
        'vision_config': {'patch_size': 14},
        'image_token_id': 248056,
        'video_token_id': 248057,
    },
    'minimax_m2': {'scoring_func': 'sigmoid'},
    'qwen2_vl': {'text_config': _QWEN2_VL_TEXT},
    'qwen2_5_vl': {'text_config': _QWEN2_VL_TEXT, 'vision_config': _QWEN2_5_TOWER},
    'qwen2_5_omni': {'thinker_config': {'text_config': _QWEN2_VL_TEXT, 'vision_config': _QWEN2_5_TOWER, **_OMNI_IDS}},
    'qwen3_vl': {'text_config': {**QWEN3_8B, **QWEN3_VL_ROPE}, 'vision_config': {'out_hidden_size': 4096}},
    'qwen3_vl_moe': {'text_config': {**QWEN3_30B, **QWEN3_VL_ROPE}, 'vision_config': {'out_hidden_size': 2048}},
    'qwen3_omni_moe': {
        'enable_audio_output': False,
        'thinker_config': {
            'text_config': {**QWEN3_30B, **QWEN3_VL_ROPE},
            'vision_config': {'out_hidden_size': 2048},
            'audio_config': {'output_dim': 2048},
            **_OMNI_IDS,
        },
    },
    'qwen4_exp': {
        'text_config': {
            **QWEN3_5,
            'eos_token_id': 248044,
            'indexer_n_heads': 4,
            'indexer_kv_heads': 1,
            'indexer_head_dim': 128,
            'indexer_budget': 2048,
            'indexer_compress_ratio': 4,
            'ple_layer_ids': [2],
        },
        'vision_config': {'out_hidden_size': 2048},
    },
    'qwen3_5': {'text_config': QWEN3_5, 'vision_config': {'out_hidden_size': 4096}},
    'qwen3_5_moe': {'text_config': QWEN3_5, 'vision_config': {'out_hidden_size': 2048}},
}
# These models come with their own code. For a text model Megatron needs only the config, so plain classes will do.
_PLAIN = {'hidden_act': 'silu', 'rms_norm_eps': 1e-6, 'rope_theta': 1e6}
_LATENT = {'q_lora_rank': 1536, 'kv_lora_rank': 512, 'qk_nope_head_dim': 128, 'qk_rope_head_dim': 64, 'v_head_dim': 128}
_LING = {'num_shared_experts': 1, 'first_k_dense_replace': 1, 'n_group': 8, 'topk_group': 4, 'use_qk_norm': True}
_LING.update(experts(256, 8, 512), score_function='sigmoid', moe_router_enable_expert_bias=True, norm_topk_prob=True)
WITH_THEIR_OWN_CODE = {
    'internlm3': dense(48, 4096, 10240, 32, 2, 128512, head_dim=128, qkv_bias=False),
    'mimo': dense(36, 4096, 11008, 32, 8, 151680, head_dim=128, attention_bias=True),
    'deepseek': {**dense(28, 2048, 10944, 16, 16, 102400, attention_bias=False), **_OLD_EXPERTS},
    'kimi_k2': {**dense(61, 7168, 18432, 64, 64, 163840, attention_bias=False), **_OLD_EXPERTS, **_LATENT, **_V3},
    'bailing_moe': dense(20, 2048, 5120, 16, 4, 157184, head_dim=128, use_bias=False, use_qkv_bias=False, **_LING),
}
_PLAIN_CLASSES = """
import torch
from transformers import PretrainedConfig, PreTrainedModel


class Config(PretrainedConfig):
    model_type = {!r}

    def __init__(self, **keys):
        if 'max_position_embeddings' in keys:  # with YaRN, transformers reads this before it has set it
            self.max_position_embeddings = keys['max_position_embeddings']
        super().__init__(**keys)


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        layer = torch.nn.ModuleDict(dict(mlp=torch.nn.Identity()))
        self.model = torch.nn.ModuleDict(dict(layers=torch.nn.ModuleList([layer])))
"""
_UPSTREAMS_NAME = {'kimi_k2': 'deepseek_v3'}
NEEDED_FLAGS = {
    'gpt_oss': {'attention_backend': 'unfused', 'padding_free': False},
    **{name: {'attention_backend': 'unfused', 'padding_free': False} for name in ('llama4', 'muse_glimmer')},
    **{name: {'attention_backend': 'unfused', 'padding_free': False} for name in ('gemma4', 'gemma4_unified')},
    'qwen4_exp': {'padding_free': False},  # without padding, its sparse attention needs a Triton kernel
}
WITH_IMAGES = (
    'glm4v',
    'glm4v_moe',
    'internvl',
    'llama4',
    'minicpmv4_6',
    'muse_glimmer',
    'qwen2_vl',
    'qwen2_5_omni',
    'qwen2_5_vl',
    'qwen3_omni_moe',
    'qwen3_vl',
    'qwen3_vl_moe',
    'qwen3_5',
    'qwen3_5_moe',
    'qwen4_exp',
)


def known():
    """Return the model types that mcore-bridge supports."""
    import swift.megatron  # noqa: F401
    from mcore_bridge.model.register import MODEL_MAPPING

    return sorted({model_type for meta in MODEL_MAPPING.values() for model_type in meta.model_types})


def _tokenizer(first_special, model_type=None):
    """Return a tokenizer with one token per byte, whose special tokens start at this id."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    vocab = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    renamed = _OTHER_NAMES.get(model_type, {})
    special = {first_special + offset: renamed.get(token, token) for token, offset in _QWEN_IDS.items()}
    roles = {role: renamed.get(token, token) for role, token in _ROLES.items()}
    vocab.update({special.get(index, f'unused{index}'): index for index in range(len(vocab), max(special) + 1)})
    names = {'eos_token': '<|im_end|>', 'pad_token': '<|endoftext|>', 'bos_token': '<|im_start|>'}
    bytewise = Qwen2Tokenizer(vocab=vocab, merges=[], **names, extra_special_tokens=roles)
    bytewise.chat_template = tiny_models.CHAT_TEMPLATE
    return bytewise


def _save_processor(config, folder):
    """Save a multimodal model's processor, with the default settings for each of its parts."""
    import transformers
    from transformers.models.auto import feature_extraction_auto, image_processing_auto, video_processing_auto

    kind = transformers.CONFIG_MAPPING[config.model_type.replace('v_moe', 'v').replace('vl_moe', 'vl')]
    is_qwen = config.model_type.startswith('qwen')
    tower = getattr(getattr(config, 'thinker_config', config), 'vision_config', None)
    patches = {'patch_size': tower.patch_size} if is_qwen and tower else {}
    first_special = 256
    if is_qwen or config.model_type in WITH_IMAGES:
        first_special = getattr(config, 'image_token_id', 151655) - _QWEN_IDS['<|image_pad|>']

    def default(mapping, **options):
        found = mapping[kind]
        return (found.get('torchvision') or found['pil'] if isinstance(found, dict) else found)(**options)

    makers = {
        'tokenizer': lambda: _tokenizer(first_special, config.model_type),
        'image_processor': lambda: default(image_processing_auto.IMAGE_PROCESSOR_MAPPING, **patches),
        'video_processor': lambda: default(video_processing_auto.VIDEO_PROCESSOR_MAPPING),
        'feature_extractor': lambda: default(feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING),
    }
    processor = transformers.PROCESSOR_MAPPING[kind]
    parts = {name: makers[name]() for name in processor.get_attributes()}
    processor(**parts, chat_template=tiny_models.CHAT_TEMPLATE).save_pretrained(folder)


def _update(config, values):
    """Put back the values that mcore-bridge reads and that transformers has dropped from the config."""
    for name, value in values.items():
        if name.endswith('_config'):
            _update(getattr(config, name), value)
        elif not hasattr(config, name):
            setattr(config, name, value)


def build(model_type, folder, values=None):
    """Write the model's folder, and return the flags that name it. Return None if it needs its publisher's code."""
    import transformers
    from swift.model import MODEL_MAPPING

    meta, folder = MODEL_MAPPING[_UPSTREAMS_NAME.get(model_type, model_type)], Path(folder)
    values, shared = (
        values or CONFIGS.get(model_type, {}),
        {'architectures': meta.architectures[:1], 'dtype': 'bfloat16'},
    )
    folder.mkdir(exist_ok=True)
    if model_type in WITH_THEIR_OWN_CODE:
        written = {'model_type': model_type, 'auto_map': write_plain_classes(model_type, folder), **shared, **_PLAIN}
        (folder / 'config.json').write_text(json.dumps({**written, **WITH_THEIR_OWN_CODE[model_type]}))
        config = None
    elif model_type in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)), **shared)
        _update(config, values)
        config.save_pretrained(folder)
    else:
        return None
    return add_tokenizer(meta, config, folder)


def write_plain_classes(model_type, folder):
    """Write classes that stand in for a publisher's own code, and return the `auto_map` that names them."""
    (folder / 'plain.py').write_text(_PLAIN_CLASSES.format(model_type))
    return {'AutoConfig': 'plain.Config', 'AutoModelForCausalLM': 'plain.Model'}


def add_tokenizer(meta, config, folder):
    """Add a byte-level tokenizer or a processor to a model's folder, and return the flags that name the model."""
    if meta.model_type == 'qwen2_5_omni':
        import torch

        torch.save({}, folder / 'spk_dict.pt')
    if meta.is_multimodal:
        _save_processor(config, folder)
    else:
        _tokenizer(256).save_pretrained(folder)
    template = (meta.template or meta.candidate_templates[0]) if meta.is_multimodal else 'chatml'
    return {'model': folder, 'model_type': meta.model_type, 'template': template}
