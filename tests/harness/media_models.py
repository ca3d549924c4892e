"""Tiny Qwen3-VL, Qwen3-Omni and GLM-4.5V models, rows with images and videos, and transformers' gradients on them."""

import inspect
import random

from tests.harness import datasets, reference, tiny_models
from tests.harness.tensors import canonical
from tests.harness.tiny_models import TOKEN_IDS
from tests.harness.training import EXACT

# With these variables, a frame of a Qwen video becomes only a few tokens.
SMALL_FRAMES = {'VIDEO_MIN_TOKEN_NUM': '4', 'VIDEO_MAX_TOKEN_NUM': '6'}
# One step on one micro-batch of four rows, in which every weight is trained.
ONE_STEP = {
    **EXACT,
    'train_iters': 1,
    'micro_batch_size': 4,
    'max_length': 512,
    'freeze_vit': False,
    'freeze_aligner': False,
}

_TEXT = {**tiny_models.TEXT_MODELS['qwen3'], 'pad_token_id': None, 'tie_word_embeddings': False}
_TOWER = {'depth': 2, 'hidden_size': 16, 'intermediate_size': 32, 'num_heads': 2, 'out_hidden_size': 32}
_TOWER['initializer_range'] = 0.1

_QWEN_ROPE = {'rope_type': 'default', 'rope_theta': 1e4, 'mrope_section': [4, 2, 2], 'mrope_interleaved': True}
_QWEN_TEXT = {**_TEXT, 'rope_parameters': _QWEN_ROPE}
_QWEN_MOE_TEXT = {**_QWEN_TEXT, 'num_experts': 4, 'num_experts_per_tok': 2, 'moe_intermediate_size': 24}
_QWEN_TOWER = {**_TOWER, 'num_position_embeddings': 16, 'deepstack_visual_indexes': [0, 1]}
_QWEN_IDS = {
    'image_token_id': TOKEN_IDS['<|image_pad|>'],
    'video_token_id': TOKEN_IDS['<|video_pad|>'],
    'vision_start_token_id': TOKEN_IDS['<|vision_start|>'],
    'vision_end_token_id': TOKEN_IDS['<|vision_end|>'],
}
_AUDIO_TOKENS = {
    'audio_token': '<|audio_pad|>',
    'audio_bos_token': '<|audio_start|>',
    'audio_eos_token': '<|audio_end|>',
}
_AUDIO_TOWER = {
    'd_model': 16,
    'encoder_layers': 1,
    'encoder_attention_heads': 2,
    'encoder_ffn_dim': 16,
    'downsample_hidden_size': 4,
    'output_dim': 32,
}

# The config's name for each of GLM's media tokens. As in the published tokenizer, each is one token.
_GLM_TOKENS = {
    'image_start_token_id': '<|begin_of_image|>',
    'image_end_token_id': '<|end_of_image|>',
    'video_start_token_id': '<|begin_of_video|>',
    'video_end_token_id': '<|end_of_video|>',
    'image_token_id': '<|image|>',
    'video_token_id': '<|video|>',
}
_GLM_ROPE = {'rope_type': 'default', 'rope_theta': 1e4, 'mrope_section': [2, 1, 1], 'partial_rotary_factor': 0.5}
_GLM_TEXT = {
    'glm4v': {**_TEXT, 'num_attention_heads': 2, 'num_hidden_layers': 2},
    'glm4v_moe': {
        **_TEXT,
        'num_hidden_layers': 2,
        'n_routed_experts': 4,
        'num_experts_per_tok': 2,
        'moe_intermediate_size': 24,
    },
}


def _save(auto_class, config, folder):
    import torch

    torch.manual_seed(0)
    tiny_models._save_random(auto_class, config, folder)


def _build_qwen3_vl(family, folder):
    import transformers

    text = _QWEN_MOE_TEXT if family.endswith('moe') else _QWEN_TEXT
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=_QWEN_TOWER, **_QWEN_IDS)
    _save(transformers.AutoModelForImageTextToText, config, folder)
    tiny_models.save_vision_processor(folder)
    return 'qwen3_vl'


def _build_qwen3_omni(family, folder):
    import transformers

    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({'additional_special_tokens': [*TOKEN_IDS, *_AUDIO_TOKENS.values()]})
    roles = {
        **_AUDIO_TOKENS,
        'image_token': '<|image_pad|>',
        'video_token': '<|video_pad|>',
        'vision_bos_token': '<|vision_start|>',
        'vision_eos_token': '<|vision_end|>',
    }
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder, extra_special_tokens=roles)
    thinker = {'text_config': _QWEN_MOE_TEXT, 'vision_config': _QWEN_TOWER, 'audio_config': _AUDIO_TOWER, **_QWEN_IDS}
    thinker['audio_token_id'] = tokenizer.convert_tokens_to_ids('<|audio_pad|>')
    thinker['audio_start_token_id'] = tokenizer.convert_tokens_to_ids('<|audio_start|>')
    config = transformers.AutoConfig.for_model(family, thinker_config=thinker, enable_audio_output=False)
    _save(transformers.AutoModelForMultimodalLM, config, folder)
    transformers.Qwen3OmniMoeProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen2VLVideoProcessor(patch_size=16),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        chat_template=tiny_models.CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return 'qwen3_omni'


def _build_glm(family, folder):
    import transformers

    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(list(_GLM_TOKENS.values()), special_tokens=True)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _GLM_TOKENS.items()}
    text = {**_GLM_TEXT[family], 'rope_parameters': _GLM_ROPE, 'pad_token_id': TOKEN_IDS['<|endoftext|>']}
    tower = {**_TOWER, 'image_size': 56}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower, **ids)
    _save(transformers.AutoModelForImageTextToText, config, folder)
    size = {'shortest_edge': 56 * 56, 'longest_edge': 200 * 200}
    transformers.Glm4vProcessor(
        image_processor=transformers.Glm4vImageProcessor(size=size),
        video_processor=transformers.Glm4vVideoProcessor(size=size),
        tokenizer=tokenizer,
        chat_template=tiny_models.CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return 'glm4_5v'


def build(family, folder):
    """Save a model with its processor, and return the flags that name it."""
    builders = {
        'qwen3_vl': _build_qwen3_vl,
        'qwen3_vl_moe': _build_qwen3_vl,
        'qwen3_omni_moe': _build_qwen3_omni,
        'glm4v': _build_glm,
        'glm4v_moe': _build_glm,
    }
    template = builders[family](family, folder)
    return {'model': folder, 'model_type': family, 'template': template}


def use_small_token_ids():
    """A setup: upstream's templates fix the ids of some media tokens far beyond the tiny vocabulary."""
    from swift.template.templates.glm import GLM4VTemplate
    from swift.template.templates.qwen import Qwen3VLTemplate

    Qwen3VLTemplate.image_token_id = _QWEN_IDS['image_token_id']
    Qwen3VLTemplate.video_token_id = _QWEN_IDS['video_token_id']
    first_glm_id = max(TOKEN_IDS.values()) + 1
    GLM4VTemplate.begin_of_image_token = first_glm_id
    GLM4VTemplate.end_of_image_token = first_glm_id + 1


def write_video(path, seed=0):
    """Write an MP4 file with two seconds of noise, and return its path."""
    import av
    import numpy as np

    rng = np.random.default_rng(seed)
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('mpeg4', rate=4)
        stream.width = 64
        stream.height = 64
        for _ in range(8):
            frame = av.VideoFrame.from_ndarray(rng.integers(0, 256, (64, 64, 3), dtype=np.uint8), format='rgb24')
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def write_rows(folder, media, video_files=False, **columns):
    """Write a dataset with a row for each list in `media`, such as ['video', 'image'], and return its path.

    A video is a list of frames, which needs no decoder, unless `video_files` is true.
    """
    from PIL import Image

    rng = random.Random(0)

    def image(height):
        path = folder / f'{rng.getrandbits(32)}.png'
        Image.frombytes('RGB', (64, height), rng.randbytes(64 * height * 3)).save(path)
        return str(path)

    def video():
        seed = rng.getrandbits(32)
        if video_files:
            return write_video(folder / f'{seed}.mp4', seed)
        return [image(64) for _ in range(4)]

    rows = datasets.chat_rows(len(media))
    for row, kinds in zip(rows, media, strict=True):
        # Words between the media spread them over the ranks that split the sequence.
        question = row['messages'][0]
        question['content'] = ''.join(f'<{kind}>{question["content"]}' for kind in kinds) or question['content']
        row['images'] = [image(rng.choice([64, 96])) for _ in range(kinds.count('image'))]
        row['videos'] = [video() for _ in range(kinds.count('video'))]
        row.update(columns)
    return datasets.write_jsonl(folder / 'rows.jsonl', rows)


def in_transformers(flags):
    """Return transformers' SFT loss on all rows, and its gradients. Each row is run alone, without padding."""
    import torch
    import transformers

    use_small_token_ids()
    rows = reference.encode(flags)
    model = transformers.AutoModelForImageTextToText.from_pretrained(flags['model'], dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(flags['model'])
    accepted = inspect.signature(model.forward).parameters
    total = 0
    supervised = 0
    for row in rows:
        # Upstream encodes in inference mode, and autograd accepts only a copy of such a tensor.
        inputs = {name: value.clone() for name, value in row.items() if name in accepted and torch.is_tensor(value)}
        inputs['input_ids'] = torch.tensor([row['input_ids']])
        inputs['mm_token_type_ids'] = torch.tensor(processor.create_mm_token_type_ids([row['input_ids']]))
        labels = torch.tensor(row['labels'][1:])
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction='sum')
        supervised += (labels != -100).sum()
    loss = total / supervised
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.item(), canonical(gradients)
