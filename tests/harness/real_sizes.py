"""Folders with the dimensions of public models, a byte-level tokenizer and no weights.

python -m tests.harness.real_sizes Qwen3.5-35B-A3B FOLDER
"""

import sys

from tests.harness import architectures
from tests.harness.architectures import QWEN3_5, QWEN3_30B, QWEN3_VL_ROPE, dense, experts

_QWEN3_235B = dense(94, 4096, 12288, 64, 4, head_dim=128, **experts(128, 8, 1536, norm_topk_prob=True))
_QWEN3_5_4B = {
    'text_config': {**QWEN3_5, **dense(32, 2560, 9216, 16, 4, 248320, tie_word_embeddings=True)},
    'vision_config': {'depth': 24, 'hidden_size': 1024, 'intermediate_size': 4096, 'out_hidden_size': 2560},
    'tie_word_embeddings': True,
}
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
DEEPSEEK_V3 = {
    **dense(61, 7168, 18432, 128, 128, 129280),
    **_MOONLIGHT,
    'n_routed_experts': 256,
    'n_shared_experts': 1,
    'num_experts_per_tok': 8,
    'moe_intermediate_size': 2048,
    'first_k_dense_replace': 3,
    'n_group': 8,
    'topk_group': 4,
    'q_lora_rank': 1536,
    'qk_nope_head_dim': 128,
    'qk_rope_head_dim': 64,
    'v_head_dim': 128,
}
_GPT_OSS_20B = {'num_hidden_layers': 24, 'num_local_experts': 32}

# Name -> transformers' model type, and its configuration where that is not the architecture's usual one.
MODELS = {
    'Qwen1.5-MoE-A2.7B': (
        'qwen2_moe',
        dense(24, 2048, 5632, 16, 16, **experts(60, 4, 1408, shared_expert_intermediate_size=5632)),
    ),
    'Qwen2.5-7B': ('qwen2', None),
    'Qwen2.5-14B': ('qwen2', dense(48, 5120, 13824, 40, 8, 152064)),
    'Qwen2.5-72B': ('qwen2', dense(80, 8192, 29568, 64, 8, 152064)),
    'Qwen2.5-VL-7B': ('qwen2_5_vl', None),
    'Qwen2.5-Omni-7B': ('qwen2_5_omni', None),
    'Qwen3-4B': ('qwen3', dense(36, 2560, 9728, 32, 8, head_dim=128, tie_word_embeddings=True)),
    'Qwen3-8B': ('qwen3', None),
    'Qwen3-14B': ('qwen3', dense(40, 5120, 17408, 40, 8, head_dim=128)),
    'Qwen3-32B': ('qwen3', dense(64, 5120, 25600, 64, 8, head_dim=128)),
    'Qwen3-30B-A3B': ('qwen3_moe', None),
    'Qwen3-235B-A22B': ('qwen3_moe', _QWEN3_235B),
    'Qwen3-Next-80B-A3B': ('qwen3_next', None),
    'Qwen3-Omni-30B-A3B': ('qwen3_omni_moe', None),
    'Qwen3-VL-8B': ('qwen3_vl', None),
    'Qwen3-VL-30B-A3B': ('qwen3_vl_moe', None),
    'Qwen3-VL-235B-A22B': (
        'qwen3_vl_moe',
        {'text_config': {**_QWEN3_235B, **QWEN3_VL_ROPE}, 'vision_config': {'out_hidden_size': 4096}},
    ),
    'Qwen3.5-4B': ('qwen3_5', _QWEN3_5_4B),
    'Qwen3.5-35B-A3B': ('qwen3_5_moe', None),
    'Moonlight-16B-A3B': ('deepseek_v3', dense(27, 2048, 11264, 16, 16, 163840, **_MOONLIGHT)),
    'GLM-4.5-Air': ('glm4_moe', None),
    'GLM-4.6V': ('glm4v_moe', None),
    'GLM-4.6V-Flash': ('glm4v', None),
    'InternVL3_5-30B-A3B': ('internvl', {'text_config': {'model_type': 'qwen3_moe', **QWEN3_30B}}),
    'InternVL3_5-GPT-OSS-20B-A4B': ('internvl', {'text_config': {'model_type': 'gpt_oss', **_GPT_OSS_20B}}),
    'gpt-oss-20b': ('gpt_oss', _GPT_OSS_20B),
    'Llama-4-Scout-17B-16E': ('llama4', None),
    'gemma-4-12B': ('gemma4_unified', None),
    'gemma-4-26B-A4B': ('gemma4', None),
    'NVIDIA-Nemotron-3.5-Lightning-30B-A3B': ('nemotron_h', None),
}


def build(name, folder):
    """Write the folder for a key of MODELS, and return the flags that name it."""
    model_type, values = MODELS[name]
    return architectures.build(model_type, folder, values)


if __name__ == '__main__':
    build(*sys.argv[1:])
