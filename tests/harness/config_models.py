"""A tiny model of each architecture that transformers and mcore-bridge both build, with any keys of its config changed.

A tensor's values depend only on its name and its shape. So two models whose configs differ in one key have the same
weights wherever they can.
"""

import copy
import zlib
from pathlib import Path

from tests.harness import reference, tiny_models
from tests.harness.ranks import in_process
from tests.harness.training import EXACT

_DENSE = {
    'vocab_size': 272,
    'hidden_size': 32,
    'intermediate_size': 48,
    'num_hidden_layers': 2,
    'num_attention_heads': 4,
    'num_key_value_heads': 2,
    'max_position_embeddings': 512,
    'tie_word_embeddings': False,
    'pad_token_id': None,
    'bos_token_id': None,
    'eos_token_id': tiny_models.TOKEN_IDS['<|im_end|>'],
}
_HEADS = {**_DENSE, 'head_dim': 16}
_QWEN_EXPERTS = {'num_experts': 8, 'num_experts_per_tok': 2, 'moe_intermediate_size': 16}
_SHARED_EXPERT = {'shared_expert_intermediate_size': 16}
_GROUPED_EXPERTS = {
    'n_routed_experts': 16,
    'num_experts_per_tok': 4,
    'n_group': 4,
    'topk_group': 2,
    'moe_intermediate_size': 16,
    'n_shared_experts': 1,
    'norm_topk_prob': True,
}
_ONE_DENSE_LAYER = {'first_k_dense_replace': 1}
_LATENT = {
    **_DENSE,
    **_GROUPED_EXPERTS,
    'num_key_value_heads': 4,
    'q_lora_rank': 24,
    'kv_lora_rank': 16,
    'qk_nope_head_dim': 16,
    'qk_rope_head_dim': 8,
    'v_head_dim': 16,
}
_LINEAR_ATTENTION = {
    **_HEADS,
    'head_dim': 32,
    'layer_types': ['linear_attention', 'full_attention'],
    'linear_num_key_heads': 2,
    'linear_num_value_heads': 4,
    'linear_key_head_dim': 8,
    'linear_value_head_dim': 8,
}


def _mrope(**others):
    """Return RoPE parameters with three position axes, for four frequencies."""
    return {'rope_parameters': {'rope_type': 'default', 'rope_theta': 100.0, 'mrope_section': [2, 1, 1], **others}}


_QWEN2_VL = {**_DENSE, **_mrope()}
_QWEN3_VL = {**_DENSE, 'head_dim': 8, **_mrope(mrope_interleaved=True)}
_QWEN3_5 = {**_LINEAR_ATTENTION, **_mrope(mrope_interleaved=True, partial_rotary_factor=0.25)}
_GLM4V = {**_DENSE, 'hidden_size': 64, **_mrope(partial_rotary_factor=0.5)}

# transformers' model type -> the config of its language model. Only the keys that transformers knows are given.
LANGUAGE_MODELS = {
    'deepseek_v2': {**_LATENT, **_ONE_DENSE_LAYER, 'norm_topk_prob': False, 'n_group': 1, 'topk_group': 1},
    'deepseek_v3': {**_LATENT, **_ONE_DENSE_LAYER},
    'dots1': {**_DENSE, **_GROUPED_EXPERTS, **_ONE_DENSE_LAYER},
    'ernie4_5': _HEADS,
    'ernie4_5_moe': {**_DENSE, 'num_hidden_layers': 3, 'moe_num_experts': 8, 'moe_k': 2, 'moe_intermediate_size': 16},
    'glm4': _HEADS,
    'glm4_moe': {**_HEADS, **_GROUPED_EXPERTS, **_ONE_DENSE_LAYER},
    'glm4_moe_lite': _LATENT,
    'glm4v': _GLM4V,
    'glm4v_moe': {**_GLM4V, **_GROUPED_EXPERTS, **_ONE_DENSE_LAYER, 'head_dim': 16},
    'gpt_oss': {**_HEADS, 'num_local_experts': 8, 'num_experts_per_tok': 2, 'sliding_window': 16},
    'hy_v3': {**_HEADS, **_QWEN_EXPERTS},
    'internvl': {**_HEADS, 'model_type': 'qwen3'},
    'llama': _DENSE,
    'llama4': {**_HEADS, 'num_hidden_layers': 4, 'intermediate_size_mlp': 40, 'num_local_experts': 8},
    'minicpmv4_6': {**_QWEN3_5, 'model_type': 'qwen3_5_text'},
    'minimax_m2': {**_HEADS, 'num_local_experts': 8, 'num_experts_per_tok': 2},
    'muse_glimmer': {**_HEADS, 'sliding_window': 16},
    'olmoe': {**_DENSE, 'num_experts': 8, 'num_experts_per_tok': 2},
    'qwen2': _DENSE,
    'qwen2_5_omni': _QWEN2_VL,
    'qwen2_5_vl': _QWEN2_VL,
    'qwen2_moe': {**_DENSE, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    'qwen2_vl': _QWEN2_VL,
    'qwen3': _HEADS,
    'qwen3_5': _QWEN3_5,
    'qwen3_5_moe': {**_QWEN3_5, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    'qwen3_moe': {**_HEADS, **_QWEN_EXPERTS},
    'qwen3_next': {**_LINEAR_ATTENTION, **_QWEN_EXPERTS, **_SHARED_EXPERT},
    'qwen3_omni_moe': {**_QWEN3_VL, **_QWEN_EXPERTS},
    'qwen3_vl': _QWEN3_VL,
    'qwen3_vl_moe': {**_QWEN3_VL, **_QWEN_EXPERTS},
}

_TOWER = {'depth': 1, 'hidden_size': 16, 'intermediate_size': 16, 'num_heads': 2, 'out_hidden_size': 32}
_QWEN3_TOWER = {**_TOWER, 'patch_size': 2, 'num_position_embeddings': 16, 'deepstack_visual_indexes': []}
_PLAIN_TOWER = {'num_hidden_layers': 1, 'hidden_size': 16, 'intermediate_size': 64, 'num_attention_heads': 2}
_AUDIO = {'encoder_layers': 1, 'd_model': 16, 'encoder_attention_heads': 2, 'encoder_ffn_dim': 16, 'output_dim': 32}
_LLAMA4_PROJECTOR = {'vision_output_dim': 32, 'projector_input_dim': 32, 'projector_output_dim': 32}
# The rest of each multimodal model's config.
_OTHER_PARTS = {
    'glm4v': {'vision_config': _TOWER},
    'glm4v_moe': {'vision_config': _TOWER},
    'internvl': {'vision_config': _PLAIN_TOWER},
    'llama4': {'vision_config': {**_PLAIN_TOWER, **_LLAMA4_PROJECTOR, 'image_size': 336}},
    'minicpmv4_6': {'vision_config': _PLAIN_TOWER, 'insert_layer_id': 0},
    'muse_glimmer': {'vision_config': _PLAIN_TOWER, 'out_hidden_size': 64, 'projector_hidden_size': 16},
    'qwen2_5_omni': {'vision_config': _TOWER, 'audio_config': _AUDIO},
    'qwen2_5_vl': {'vision_config': _TOWER},
    'qwen2_vl': {'vision_config': {'depth': 1, 'embed_dim': 16, 'hidden_size': 32, 'num_heads': 2}},
    'qwen3_5': {'vision_config': _QWEN3_TOWER},
    'qwen3_5_moe': {'vision_config': _QWEN3_TOWER},
    'qwen3_omni_moe': {'vision_config': _QWEN3_TOWER, 'audio_config': {**_AUDIO, 'downsample_hidden_size': 4}},
    'qwen3_vl': {'vision_config': _QWEN3_TOWER},
    'qwen3_vl_moe': {'vision_config': _QWEN3_TOWER},
}
_WITH_THINKER = ('qwen2_5_omni', 'qwen3_omni_moe')
OUTER = 'outer.'  # a changed key with this prefix belongs to the config around the language model's


def is_multimodal(model_type):
    return model_type in _OTHER_PARTS


def make_config(model_type, changes=None):
    """Return transformers' config of the tiny model, with these keys changed."""
    import transformers

    text = copy.deepcopy(LANGUAGE_MODELS[model_type])
    outer = {'tie_word_embeddings': False, **copy.deepcopy(_OTHER_PARTS.get(model_type, {}))}
    for key, value in copy.deepcopy(changes or {}).items():
        if key.startswith(OUTER):
            outer[key.removeprefix(OUTER)] = value
        else:
            text[key] = value

    values = text
    if is_multimodal(model_type):
        values = {**outer, 'text_config': text}
    if model_type in _WITH_THINKER:
        values = {'thinker_config': values, 'enable_audio_output': False}
    return transformers.AutoConfig.for_model(model_type, **values)


def _auto_class(model_type):
    import transformers

    if model_type in _WITH_THINKER:
        return transformers.AutoModelForTextToWaveform
    if is_multimodal(model_type):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def make_model(model_type, changes=None):
    """Return transformers' model, in evaluation mode. Its biases, norms and router biases have noise too."""
    import torch

    config = make_config(model_type, changes)
    model = _auto_class(model_type).from_config(config, dtype=torch.float32, attn_implementation='eager')
    for name, tensor in model.state_dict().items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = 0.15 * torch.randn(tensor.shape, generator=generator)
        if name.endswith('A_log'):  # as initialised, linear attention forgets each token at once
            tensor.copy_(noise - 2)
        elif tensor.ndim == 1 and 'norm' in name:
            tensor.add_(noise)
        elif tensor.is_floating_point():
            tensor.copy_(noise)
    return model.eval()


def _save(model_type, folder, changes):
    import transformers

    make_model(model_type, changes).save_pretrained(folder)
    tokenizer = tiny_models.tokenizer()
    tokenizer.save_pretrained(folder)
    if model_type == 'llama4':
        images = transformers.Llama4ImageProcessor()
        transformers.Llama4Processor(image_processor=images, tokenizer=tokenizer).save_pretrained(folder)


def one_step(model_type, folder, dataset, **changes):
    """Save a text model or a Llama 4 with these keys changed. Return the flags of one SFT step on it."""
    in_process(_save, model_type, folder, changes)
    model = {'model': Path(folder), 'model_type': model_type, 'template': 'chatml'}
    return {**EXACT, **model, 'dataset': dataset, 'train_iters': 1}


def _first_step(flags):
    import torch

    auto_class = _auto_class(flags['model_type'])
    model = auto_class.from_pretrained(flags['model'], dtype=torch.float32, attn_implementation='eager')
    total = 0
    supervised = 0
    for row in reference.encode(flags)[: flags['global_batch_size']]:
        logits = model(input_ids=torch.tensor([row['input_ids']])).logits[0, :-1]
        labels = torch.tensor(row['labels'][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction='sum')
        supervised += (labels != -100).sum()
    loss = total / supervised
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return {'loss': [loss.item()], 'grad_norm': [torch.cat(gradients).norm().item()]}


def first_step(flags):
    """Return the loss and the gradient norm of the job's first step in transformers, for `reference.assert_matches`."""
    return in_process(_first_step, flags)
