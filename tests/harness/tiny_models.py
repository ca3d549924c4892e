"""Tiny random models with their tokenizers and processors, built offline.

python -m tests.harness.tiny_models qwen3_5_moe FOLDER
"""

import sys
from pathlib import Path

SPECIAL_TOKENS = [
    '<|endoftext|>',
    '<|im_start|>',
    '<|im_end|>',
    '<|vision_start|>',
    '<|vision_end|>',
    '<|image_pad|>',
    '<|video_pad|>',
    '<think>',
    '</think>',
]
TOKEN_IDS = {token: 256 + index for index, token in enumerate(SPECIAL_TOKENS)}
CHAT_TEMPLATE = (
    '{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}'
    '{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}'
)

_COMMON = {
    'vocab_size': 384,
    'hidden_size': 32,
    'num_hidden_layers': 4,
    'num_attention_heads': 4,
    'num_key_value_heads': 2,
    'max_position_embeddings': 512,
    'initializer_range': 0.1,
    'bos_token_id': None,
    'eos_token_id': TOKEN_IDS['<|im_end|>'],
}
_DENSE = {**_COMMON, 'intermediate_size': 64}
_EXPERTS = {'num_experts': 8, 'num_experts_per_tok': 2, 'moe_intermediate_size': 16}

# transformers' model type -> its configuration. The keys are ms-swift's model types too.
TEXT_MODELS = {
    'qwen3': {**_DENSE, 'head_dim': 16},
    'llama': {**_DENSE, 'tie_word_embeddings': True},
    'qwen2': _DENSE,
    'mistral': {**_DENSE, 'sliding_window': 8},
    'qwen3_moe': {**_DENSE, **_EXPERTS, 'head_dim': 16, 'norm_topk_prob': True},
}
# Everything that TP 8, PP 2 and EP 8 divide is kept divisible, and there are fewer kv heads than TP ranks.
_QWEN3_5_TEXT = {
    **_COMMON,
    'num_attention_heads': 16,
    'head_dim': 32,
    'full_attention_interval': 2,
    'linear_num_key_heads': 8,
    'linear_num_value_heads': 16,
    'linear_key_head_dim': 8,
    'linear_value_head_dim': 8,
    'mtp_num_hidden_layers': 1,
    'rope_parameters': {
        'rope_type': 'default',
        'rope_theta': 10000.0,
        'partial_rotary_factor': 0.25,
        'mrope_section': [2, 1, 1],
        'mrope_interleaved': True,
    },
}
VISION_MODELS = {
    'qwen3_5': {**_QWEN3_5_TEXT, 'intermediate_size': 64},
    'qwen3_5_moe': {**_QWEN3_5_TEXT, **_EXPERTS, 'shared_expert_intermediate_size': 16},
}
_QWEN3_5_VISION = {
    'depth': 1,
    'hidden_size': 16,
    'intermediate_size': 32,
    'num_heads': 2,
    'out_hidden_size': _COMMON['hidden_size'],
    'num_position_embeddings': 16,
}


def tokenizer():
    """Return a tokenizer with one token per byte."""
    from tokenizers import pre_tokenizers
    from transformers import Qwen2Tokenizer

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {**{symbol: index for index, symbol in enumerate(alphabet)}, **TOKEN_IDS}
    bytewise = Qwen2Tokenizer(vocab=vocab, merges=[], eos_token='<|im_end|>', pad_token='<|endoftext|>')
    bytewise.add_special_tokens({'additional_special_tokens': SPECIAL_TOKENS})
    bytewise.chat_template = CHAT_TEMPLATE
    return bytewise


def _save_random(auto_class, config, folder):
    """Save a model with random weights, changed so that the tests notice more mistakes."""
    import torch

    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # As initialised, linear attention forgets each token at once, and its state would go untested.
            if name.endswith('A_log'):
                parameter.sub_(4)
            # Norm weights and biases start as constants, which would hide a mix-up between them.
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def _add_mtp_weights(path):
    """Add an MTP layer shaped like the last layer. Published checkpoints have one, but transformers builds none."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(path)
    last = f'model.language_model.layers.{_COMMON["num_hidden_layers"] - 1}.'
    hidden = _COMMON['hidden_size']
    shapes = {name.replace(last, 'layers.0.'): weight.shape for name, weight in weights.items() if last in name}
    shapes['fc.weight'] = (hidden, 2 * hidden)
    shapes.update({f'{name}.weight': (hidden,) for name in ('norm', 'pre_fc_norm_embedding', 'pre_fc_norm_hidden')})
    weights.update({f'mtp.{name}': 0.1 * torch.randn(shape) for name, shape in shapes.items()})
    save_file(weights, path, metadata={'format': 'pt'})


def _build_qwen3_5(family, folder, sizes):
    """Save a Qwen3.5 with its vision tower, its MTP layer and its processor."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family,
        text_config={**VISION_MODELS[family], **sizes},
        vision_config=_QWEN3_5_VISION,
        image_token_id=TOKEN_IDS['<|image_pad|>'],
        video_token_id=TOKEN_IDS['<|video_pad|>'],
        vision_start_token_id=TOKEN_IDS['<|vision_start|>'],
        vision_end_token_id=TOKEN_IDS['<|vision_end|>'],
    )
    # transformers consumes this key, and mcore-bridge reads it.
    config.text_config.full_attention_interval = _QWEN3_5_TEXT['full_attention_interval']
    _save_random(transformers.AutoModelForImageTextToText, config, folder)
    _add_mtp_weights(folder / 'model.safetensors')
    save_vision_processor(folder)


def save_vision_processor(folder):
    """Save Qwen3.5's processor for images and videos."""
    import transformers

    image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
    image_processor.save_pretrained(folder)  # as published models have it. ms-swift 4.0 looks for this file
    transformers.Qwen3VLProcessor(
        image_processor=image_processor,
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=tokenizer(),
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def build(family, folder, seed=0, sizes=None):
    """Save a model of a family in TEXT_MODELS or VISION_MODELS. `sizes` replaces values of its config."""
    import torch
    import transformers

    torch.manual_seed(seed)
    if family in VISION_MODELS:
        _build_qwen3_5(family, Path(folder), sizes or {})
    else:
        config = transformers.AutoConfig.for_model(family, **{**TEXT_MODELS[family], **(sizes or {})})
        _save_random(transformers.AutoModelForCausalLM, config, folder)
        tokenizer().save_pretrained(folder)


if __name__ == '__main__':
    build(*sys.argv[1:])
