"""Make a shrunken model's processor turn an image into only a few tokens.

The samples of a small job are short. With its real settings, InternVL's processor makes at least 256 tokens of any
image, and no room would be left for the response. Qwen's templates need nothing here, as variables limit their images.
"""

from pathlib import Path

from swift_guard.files import read_json, write_json
from swift_guard.upstream import Json

_TILE_PATCHES = 8  # the patches along one side of a tile. Merged in squares of four, they make 16 tokens
_MAX_TILES = 2  # per image, not counting its thumbnail

# The settings that do not depend on the model's config, by model type.
_GLM_SIZE = {'shortest_edge': 2 * 56 * 56, 'longest_edge': 2 * 128 * 128}  # in pixels, over an image's two frames
_IMAGE_SETTINGS: dict[str, Json] = {
    'glm4v': {'size': _GLM_SIZE},
    'glm4v_moe': {'size': _GLM_SIZE},
    'minicpmv4_6': {'scale_resolution': 112},
    'muse_glimmer': {'max_image_tokens': 16},
}

_PROCESSOR_FILE = 'processor_config.json'
# transformers 5 nests the settings of a processor's parts in the processor's file. Older releases wrote these files.
_FILES_OF_PARTS = {'image_processor': 'preprocessor_config.json', 'video_processor': 'video_preprocessor_config.json'}


def reduce(config: Json, folder: Path) -> None:
    """Change the processor's files in the shrunken model's folder, and the keys of `config` that must match them."""
    model_type = config.get('model_type')
    if model_type in _IMAGE_SETTINGS:
        _update_part(folder, 'image_processor', _IMAGE_SETTINGS[model_type])
    elif model_type == 'internvl':
        _reduce_internvl(config, folder)
    elif model_type == 'llama4':
        _reduce_llama4(config, folder)


def _reduce_internvl(config: Json, folder: Path) -> None:
    """Make InternVL's tiles smaller. Videos are cut into the same tiles as images."""
    tower = config['vision_config']
    patch_size = tower['patch_size']
    if isinstance(patch_size, list):
        patch_size = patch_size[0]
    side = _TILE_PATCHES * patch_size
    tower['image_size'] = [side, side]
    config['image_seq_length'] = round(_TILE_PATCHES * config['downsample_ratio']) ** 2

    size = {'height': side, 'width': side}
    _update_part(folder, 'image_processor', {'size': size, 'max_patches': _MAX_TILES})
    _update_part(folder, 'video_processor', {'size': size})
    _update_processor(folder, {'image_seq_length': config['image_seq_length']})


def _reduce_llama4(config: Json, folder: Path) -> None:
    """Make Llama 4's patches larger. The tiles must keep their size, which mcore-bridge's dummy image has too."""
    tower = config['vision_config']
    tower['patch_size'] = tower['image_size'] // _TILE_PATCHES
    _update_part(folder, 'image_processor', {'max_patches': _MAX_TILES})
    _update_processor(folder, {'patch_size': tower['patch_size']})


def _update_processor(folder: Path, settings: Json) -> None:
    path = folder / _PROCESSOR_FILE
    write_json(path, {**(read_json(path) or {}), **settings})


def _update_part(folder: Path, part: str, settings: Json) -> None:
    """Change the settings of the image processor or the video processor, in each file that has them."""
    nested = (read_json(folder / _PROCESSOR_FILE) or {}).get(part)
    if nested:
        _update_processor(folder, {part: {**nested, **settings}})

    path = folder / _FILES_OF_PARTS[part]
    written = read_json(path)
    if written:
        write_json(path, {**written, **settings})
