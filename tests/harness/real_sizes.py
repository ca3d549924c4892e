"""Folders with the dimensions of public models, a byte-level tokenizer and no weights.

python -m tests.harness.real_sizes Qwen3.5-35B-A3B FOLDER
"""

import sys
from pathlib import Path

from tests.harness import tiny_models


def _dense(layers, hidden, ffn, heads, groups, vocab=151936, **others):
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


def _experts(count, chosen, ffn, **others):
    return {'num_experts': count, 'num_experts_per_tok': chosen, 'moe_intermediate_size': ffn, **others}


_QWEN3_5_TEXT = {
    **_dense(40, 2048, 512, 16, 2, 248320, head_dim=256),
    **_experts(256, 8, 512, shared_expert_intermediate_size=512),
    'full_attention_interval': 4,
    'linear_num_key_heads': 16,
    'linear_num_value_heads': 32,
    'linear_key_head_dim': 128,
    'linear_value_head_dim': 128,
    'mtp_num_hidden_layers': 1,
    'rope_parameters': {
        'rope_type': 'default',
        'rope_theta': 1e7,
        'partial_rotary_factor': 0.25,
        'mrope_section': [11, 11, 10],
        'mrope_interleaved': True,
    },
}
_QWEN3_5_VISION = {'depth': 27, 'hidden_size': 1152, 'intermediate_size': 4304, 'out_hidden_size': 2048}
_MOONLIGHT = {
    'n_routed_experts': 64,
    'n_shared_experts': 2,
    'num_experts_per_tok': 6,
    'moe_intermediate_size': 1408,
    'first_k_dense_replace': 1,
    'n_group': 1,
    'topk_group': 1,
    'q_lora_rank': None,
    'kv_lora_rank': 512,
    'scoring_func': 'sigmoid',
}

# Name -> transformers' model type and configuration.
MODELS = {
    'Qwen1.5-MoE-A2.7B': (
        'qwen2_moe',
        _dense(24, 2048, 5632, 16, 16, **_experts(60, 4, 1408, shared_expert_intermediate_size=5632)),
    ),
    'Qwen2.5-7B': ('qwen2', _dense(28, 3584, 18944, 28, 4, 152064)),
    'Qwen2.5-14B': ('qwen2', _dense(48, 5120, 13824, 40, 8, 152064)),
    'Qwen2.5-72B': ('qwen2', _dense(80, 8192, 29568, 64, 8, 152064)),
    'Qwen3-4B': ('qwen3', _dense(36, 2560, 9728, 32, 8, head_dim=128, tie_word_embeddings=True)),
    'Qwen3-8B': ('qwen3', _dense(36, 4096, 12288, 32, 8, head_dim=128)),
    'Qwen3-14B': ('qwen3', _dense(40, 5120, 17408, 40, 8, head_dim=128)),
    'Qwen3-32B': ('qwen3', _dense(64, 5120, 25600, 64, 8, head_dim=128)),
    'Qwen3-30B-A3B': (
        'qwen3_moe',
        _dense(48, 2048, 6144, 32, 4, head_dim=128, **_experts(128, 8, 768, norm_topk_prob=True)),
    ),
    'Moonlight-16B-A3B': ('deepseek_v3', _dense(27, 2048, 11264, 16, 16, 163840, **_MOONLIGHT)),
    'Qwen3.5-35B-A3B': ('qwen3_5_moe', {'text_config': _QWEN3_5_TEXT, 'vision_config': _QWEN3_5_VISION}),
}


def flags(name, folder):
    model_type = MODELS[name][0]
    return {'model': folder, 'model_type': model_type, 'template': 'qwen3_5' if '3_5' in model_type else 'chatml'}


def build(name, folder):
    import transformers

    model_type, values = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **values, dtype='bfloat16')
    if 'vision_config' in values:
        config.architectures = ['Qwen3_5MoeForConditionalGeneration']
        config.text_config.full_attention_interval = _QWEN3_5_TEXT['full_attention_interval']
        tiny_models.save_vision_processor(Path(folder))
    else:
        tiny_models.tokenizer().save_pretrained(folder)
    config.save_pretrained(folder)
    return flags(name, folder)


if __name__ == '__main__':
    build(*sys.argv[1:])
