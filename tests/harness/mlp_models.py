"""Tiny models whose MLPs or experts are stored in different ways, and the flags of a short job on each."""

import json

from tests.harness import architectures, tiny_models
from tests.harness.ranks import in_process
from tests.harness.reference import _sft_loss, encode
from tests.harness.saved_forms import validated

_SIZES = {
    'vocab_size': 384,
    'hidden_size': 32,
    'intermediate_size': 48,
    'num_hidden_layers': 3,
    'num_attention_heads': 4,
    'num_key_value_heads': 2,
    'max_position_embeddings': 512,
    'initializer_range': 0.15,
    'pad_token_id': None,
    'bos_token_id': None,
    'eos_token_id': tiny_models.TOKEN_IDS['<|im_end|>'],
    'tie_word_embeddings': False,
}
_TOP_2 = {**_SIZES, 'num_experts_per_tok': 2}
_QWEN = {**_TOP_2, 'num_experts': 4, 'moe_intermediate_size': 24}
_DEEPSEEK = {
    **_TOP_2,
    'n_routed_experts': 4,
    'moe_intermediate_size': 24,
    'n_shared_experts': 1,
    'first_k_dense_replace': 1,
    'n_group': 1,
    'topk_group': 1,
}
_LATENT = {
    **_DEEPSEEK,
    'num_key_value_heads': 4,
    'q_lora_rank': 16,
    'kv_lora_rank': 16,
    'qk_nope_head_dim': 8,
    'qk_rope_head_dim': 8,
    'v_head_dim': 16,
}
# transformers ignores these keys and always computes so. mcore-bridge reads them.
_HY_V3_KEYS = {'qk_norm': True, 'moe_router_use_sigmoid': True, 'moe_router_enable_expert_bias': True}
_ROPE = {'rope_type': 'default', 'rope_theta': 1e4}
_QWEN_TOWER = {'depth': 1, 'hidden_size': 16, 'intermediate_size': 32, 'num_heads': 2, 'out_hidden_size': 32}
_QWEN3_VL_TEXT = {
    **_QWEN,
    'head_dim': 16,
    'rope_parameters': {**_ROPE, 'mrope_section': [4, 2, 2], 'mrope_interleaved': True},
}
_QWEN3_VL_TOWER = {**_QWEN_TOWER, 'num_position_embeddings': 16, 'deepstack_visual_indexes': [0]}
_GLM_ROPE = {'rope_parameters': {**_ROPE, 'mrope_section': [2, 1, 1], 'partial_rotary_factor': 0.5}}

# transformers' model type -> its configuration.
CONFIGS = {
    'glm4': {**_SIZES, 'head_dim': 16},
    'glm4v': {'text_config': {**_SIZES, 'hidden_size': 64, **_GLM_ROPE}, 'vision_config': _QWEN_TOWER},
    'glm4v_moe': {'text_config': {**_DEEPSEEK, 'head_dim': 16, **_GLM_ROPE}, 'vision_config': _QWEN_TOWER},
    'glm4_moe': {**_DEEPSEEK, 'head_dim': 16},
    'glm4_moe_lite': _LATENT,
    'deepseek_v2': _LATENT,
    'deepseek_v3': {**_LATENT, 'scoring_func': 'sigmoid'},
    'dots1': {**_DEEPSEEK, 'norm_topk_prob': True},
    'ernie4_5_moe': {
        **_SIZES,
        'moe_num_experts': 4,
        'moe_k': 2,
        'moe_intermediate_size': 24,
        'moe_num_shared_experts': 1,
        'moe_layer_start_index': 1,
    },
    'qwen2_moe': {**_QWEN, 'shared_expert_intermediate_size': 16},
    'qwen3_moe': {**_QWEN, 'head_dim': 16},
    'qwen3_next': {
        **_QWEN,
        'num_hidden_layers': 2,
        'head_dim': 32,
        'shared_expert_intermediate_size': 16,
        'full_attention_interval': 2,
        'linear_num_key_heads': 2,
        'linear_num_value_heads': 4,
        'linear_key_head_dim': 8,
        'linear_value_head_dim': 8,
    },
    'olmoe': {**_TOP_2, 'num_experts': 4},
    'hy_v3': {**_QWEN, 'head_dim': 16, 'num_shared_experts': 1, 'first_k_dense_replace': 1, **_HY_V3_KEYS},
    'minimax_m2': {**_TOP_2, 'num_local_experts': 4, 'head_dim': 16, 'scoring_func': 'sigmoid', 'use_qk_norm': True},
    'gpt_oss': {**_TOP_2, 'num_local_experts': 4, 'head_dim': 16, 'num_hidden_layers': 2, 'intermediate_size': 32},
    'qwen3_vl_moe': {'text_config': _QWEN3_VL_TEXT, 'vision_config': _QWEN3_VL_TOWER, 'tie_word_embeddings': False},
    'qwen3_omni_moe': {
        'enable_audio_output': False,
        'thinker_config': {
            'text_config': _QWEN3_VL_TEXT,
            'vision_config': _QWEN3_VL_TOWER,
            'audio_config': {
                'encoder_layers': 1,
                'encoder_attention_heads': 2,
                'encoder_ffn_dim': 16,
                'd_model': 16,
                'output_dim': 32,
                'downsample_hidden_size': 8,
            },
            'vision_start_token_id': 265,
            'image_token_id': 268,
            'video_token_id': 269,
        },
    },
}
_PADDED = {'padding_free': False}
_NEEDED_FLAGS = {
    **architectures.NEEDED_FLAGS,
    **dict.fromkeys(('glm4v', 'glm4v_moe', 'qwen3_vl_moe', 'qwen3_omni_moe'), _PADDED),
}


def _auto_class(model_type):
    import transformers

    if model_type == 'qwen3_omni_moe':
        return transformers.AutoModelForMultimodalLM
    if 'text_config' in CONFIGS[model_type]:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _build(model_type, folder, text_sizes):
    import torch
    import transformers

    values = json.loads(json.dumps(CONFIGS[model_type]))
    values.get('text_config', values).update(text_sizes)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)))
    architectures._update(config, values)
    torch.manual_seed(0)
    _auto_class(model_type).from_config(config, dtype=torch.float32).save_pretrained(folder)
    if {'text_config', 'thinker_config'} & values.keys():
        config.image_token_id = 268  # Keeps the tokenizer's ids within the vocabulary.
        architectures._save_processor(config, folder)
    else:
        tiny_models.tokenizer().save_pretrained(folder)


def short_job(model_type, sft, folder, **text_sizes):
    """Build the model in `folder`. Return the flags of two large steps on it, and an evaluation."""
    in_process(_build, model_type, folder / 'model', text_sizes)
    model = {'model': folder / 'model', 'model_type': model_type, 'template': 'chatml'}
    return validated({**sft, **model, **_NEEDED_FLAGS.get(model_type, {})}, folder)


def _loss(flags, folder):
    import peft
    import torch

    is_adapter = (folder / 'adapter_config.json').exists()
    base = flags['model'] if is_adapter else folder
    model = _auto_class(flags['model_type']).from_pretrained(base, dtype=torch.float32, attn_implementation='eager')
    if is_adapter:
        peft.PeftModel.from_pretrained(model, folder)  # This changes `model` in place.
    language_model = getattr(model, 'thinker', model).eval()
    rows = encode({**flags, 'dataset': flags['val_dataset']})
    with torch.no_grad():
        return _sft_loss(lambda inputs: language_model(**inputs), None, rows).item()


def saved_loss(flags, folder):
    """Return the loss of a saved model in transformers, or of an adapter in PEFT, on the job's validation rows."""
    return in_process(_loss, flags, folder)
