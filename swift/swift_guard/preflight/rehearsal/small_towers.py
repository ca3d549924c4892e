"""Reduce the config of a vision or audio tower to one narrow layer.

Towers are modules of transformers, and no rank splits them. So unlike a language model, a tower may lose heads.
"""

from swift_guard.upstream import Json

_PORTABLE_HEAD_SIZE = 4
_NATIVE_HEADS = 2
_PATCHES_PER_IMAGE_TOKEN = 4

# Of these keys, the first that a tower has is its width. Qwen2-VL's `hidden_size` is the width of its output.
_WIDTH_KEYS = ('embed_dim', 'd_model', 'hidden_size')
_HEAD_COUNT_KEYS = ('num_heads', 'num_attention_heads', 'encoder_attention_heads', 'num_key_value_heads')
_DEPTH_KEYS = ('depth', 'num_hidden_layers', 'encoder_layers')
# Llama 4's projector takes `intermediate_size` for the width of the merged patches, and its own sizes must be equal.
_MLP_KEYS = ('intermediate_size', 'encoder_ffn_dim', 'projector_input_dim', 'projector_output_dim', 'vision_output_dim')
_AUDIO_CHANNELS = 16  # of the convolutions in front of Qwen3-Omni's audio tower
_OUTPUT_KEYS = ('out_hidden_size', 'hidden_size', 'output_dim', 'text_hidden_size')


def reduce(tower: Json, config: Json, real_hidden_size: int, small_hidden_size: int, *, native_kernels: bool) -> None:
    """Reduce a tower that is part of `config`. The two hidden sizes are those of the language model."""
    width_key = _first_key(tower, _WIDTH_KEYS)
    for key in _OUTPUT_KEYS:
        if key != width_key and tower.get(key) == real_hidden_size:
            tower[key] = small_hidden_size  # the tower's output goes into the language model

    heads_key = _first_key(tower, _HEAD_COUNT_KEYS)
    if not width_key or not heads_key:
        return  # a tower of an unknown shape is valid as it is

    real_width = tower[width_key]
    heads = tower[heads_key]
    if native_kernels:
        # FlashAttention refuses a head size that is not a multiple of 8. With the real size, the job's own kernel runs.
        small_heads = min(heads, _NATIVE_HEADS)
        small_width = real_width // heads * small_heads
    else:
        small_heads = heads
        small_width = min(real_width, _PORTABLE_HEAD_SIZE * heads)

    merged_patch_width = _PATCHES_PER_IMAGE_TOKEN * small_width
    if config.get('out_hidden_size') == _PATCHES_PER_IMAGE_TOKEN * real_width:
        config['out_hidden_size'] = merged_patch_width
    if config.get('projector_hidden_size'):
        config['projector_hidden_size'] = min(config['projector_hidden_size'], merged_patch_width)
    for part in (config, tower):
        if part.get('insert_layer_id', 0) > 0:  # MiniCPM-V merges patches after this layer
            part['insert_layer_id'] = 0

    for key, value in tower.items():
        if not value:
            continue
        if key == width_key:
            tower[key] = small_width
        elif key in _HEAD_COUNT_KEYS:
            tower[key] = min(value, small_heads)
        elif key in _DEPTH_KEYS:
            tower[key] = 1
        elif key == 'layer_types':
            tower[key] = value[-1:]
        elif key.endswith('_indexes'):  # the numbers of layers that have a special role
            tower[key] = [0]
        elif key in _MLP_KEYS:
            tower[key] = min(value, merged_patch_width)
        elif key == 'downsample_hidden_size':
            tower[key] = min(value, _AUDIO_CHANNELS)


def _first_key(tower: Json, keys: tuple[str, ...]) -> str | None:
    """Return the first of these keys that has a value in the tower's config."""
    for key in keys:
        if tower.get(key):
            return key
    return None
