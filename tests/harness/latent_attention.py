"""A tiny DeepSeek-V3, which has multi-head latent attention, a shared expert and a router with a bias."""

from tests.harness import tiny_models

DEEPSEEK_V3 = {
    **tiny_models.TEXT_MODELS['qwen2'],
    'num_hidden_layers': 2,
    'num_key_value_heads': 4,
    'q_lora_rank': 24,
    'kv_lora_rank': 16,
    'qk_nope_head_dim': 16,
    'qk_rope_head_dim': 8,
    'v_head_dim': 16,
    'first_k_dense_replace': 1,
    'moe_intermediate_size': 16,
    'n_routed_experts': 4,
    'num_experts_per_tok': 2,
    'n_group': 1,
    'topk_group': 1,
    'scoring_func': 'sigmoid',
}


def build(folder, changed_keys=()):
    """Save the model with these keys of its config changed, and return the flags that name it."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model('deepseek_v3', **DEEPSEEK_V3 | dict(changed_keys))
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)
    return {'model': folder, 'model_type': 'deepseek_v3', 'template': 'chatml'}
