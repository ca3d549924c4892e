"""A shrunken model's processor makes few tokens of a large image, whichever release of transformers wrote its files."""

import json

import pytest

from swift_guard.preflight.rehearsal import small_images
from tests.harness import architectures
from tests.harness.ranks import in_process

PLACEHOLDERS = {
    'glm4v': '<|image|>',
    'internvl': '<IMG_CONTEXT>',
    'llama4': '<|image|>',
    'minicpmv4_6': '<|image_pad|>',
    'muse_glimmer': '<|patch|>',
}
FEW_TOKENS = 64


def _image_tokens(model_type, folder, config):
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(folder)
    encoded = processor(text=[PLACEHOLDERS[model_type]], images=[Image.new('RGB', (900, 600))], return_tensors='pt')
    token_id = config.get('image_token_id') or config['image_token_index']
    return int((encoded['input_ids'] == token_id).sum())


def _image_tokens_before_and_after(model_type, folder):
    architectures.build(model_type, folder)
    config = json.loads((folder / 'config.json').read_text())
    before = _image_tokens(model_type, folder, config)
    small_images.reduce(config, folder)
    return before, _image_tokens(model_type, folder, config)


@pytest.mark.long
@pytest.mark.parametrize('model_type', PLACEHOLDERS)
def test_a_large_image_becomes_few_tokens(model_type, tmp_path):
    before, after = in_process(_image_tokens_before_and_after, model_type, tmp_path / 'model')
    assert before > 2 * FEW_TOKENS
    assert 0 < after <= FEW_TOKENS


def test_the_separate_files_of_older_releases_are_changed(tmp_path):
    real_size = {'size': {'height': 448, 'width': 448}}
    for name in ('preprocessor_config.json', 'video_preprocessor_config.json'):
        (tmp_path / name).write_text(json.dumps({**real_size, 'do_resize': True}))
    (tmp_path / 'processor_config.json').write_text(json.dumps({'image_seq_length': 256}))
    config = {'model_type': 'internvl', 'downsample_ratio': 0.5, 'vision_config': {'patch_size': [14, 14]}}

    small_images.reduce(config, tmp_path)

    written = {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    small = {'size': {'height': 112, 'width': 112}, 'do_resize': True}
    assert written['preprocessor_config.json'] == {**small, 'max_patches': 2}
    assert written['video_preprocessor_config.json'] == small
    assert written['processor_config.json'] == {'image_seq_length': 16}
