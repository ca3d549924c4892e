"""Shrink a model's config to a narrow and shallow model of the same architecture.

The numbers of heads and of experts stay the same, so the job's parallel layout stays valid. Every key that is not a
size stays too, so the model computes the same function. Start reading at `write_config`.
"""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from swift_guard.files import read_json
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal import small_depth, small_images, small_towers, small_width
from swift_guard.upstream import Config, Json, Model, Tensor

MAX_COPIED_FILE_BYTES = 256 << 20  # 256 MiB, for a file of the tokenizer or the processor
SHORT_LENGTH = 16  # in tokens. Even a short sample crosses a window or a chunk of this length

# The keys under which a multimodal config nests the config of its language model.
_TEXT_CONFIG_KEYS = ('text_config', 'llm_config', 'language_config', 'thinker_config')
_TOWER_CONFIG_KEYS = ('vision_config', 'audio_config')
# The sizes that a language model's config must have under these names.
_REQUIRED_SIZES = ('num_hidden_layers', 'hidden_size', 'num_attention_heads', 'vocab_size')
# The lengths beyond which a model treats tokens differently.
_LENGTH_KEYS = ('sliding_window', 'attention_chunk_size', 'floor_scale')
# The sizes whose change the report shows, with the report's word for each.
_REPORTED_SIZES = {'num_hidden_layers': 'layers', 'hidden_size': 'hidden size', 'vocab_size': 'vocabulary'}


def write_config(
    job: Job,
    real_config: Config,
    folder: Path,
    *,
    native_kernels: bool,
    real_max_length: int = 0,
    vocabulary_size: int | None = None,
) -> tuple[Job, list[str]]:
    """Create a model folder that has the shrunken config and the real tokenizer, but no weights yet.

    `real_config` is the config as transformers has loaded it, with its defaults filled in. `real_max_length` is the
    user's --max_length. `vocabulary_size` replaces the usual size of the small vocabulary. Return the job that uses the
    new folder, and a description of each change for the report.
    """
    source_folder = Path(job['model'])
    _copy_all_but_weights(source_folder, folder)

    with_defaults = json.loads(real_config.to_json_string(use_diff=False))
    config = _merge_configs(with_defaults, read_json(source_folder / 'config.json') or {})
    small = shrink(
        config, job, native_kernels=native_kernels, real_max_length=real_max_length, vocabulary_size=vocabulary_size
    )
    small_images.reduce(small.config, folder)
    (folder / 'config.json').write_text(json.dumps(small.config, indent=2))
    return job.changed(model=str(folder), **small.stage_flags), small.changes


class SmallConfig(NamedTuple):
    config: Json
    stage_flags: dict[str, int]  # the new values of the job's flags for uneven pipeline stages
    changes: list[str]  # for the report


def shrink(
    real_config: Json, job: Job, *, native_kernels: bool, real_max_length: int = 0, vocabulary_size: int | None = None
) -> SmallConfig:
    """Return the shrunken version of the contents of a config.json."""
    config = copy.deepcopy(real_config)
    *outer_configs, text_config = _configs_down_to_text(config)
    for key in _REQUIRED_SIZES:
        if not isinstance(text_config.get(key), int):
            raise NotChecked(f'The model cannot be shrunk, because its config has no number under the key `{key}`.')
    real = copy.deepcopy(text_config)

    stage_flags = small_depth.reduce(text_config, job)
    small_width.reduce(text_config, job, is_multimodal=bool(outer_configs), native_kernels=native_kernels)
    if vocabulary_size:
        text_config['vocab_size'] = vocabulary_size
    length_changes = _shorten_lengths(text_config, real_max_length)
    for key, value in text_config.items():
        if 'dropout' in key and isinstance(value, float):
            text_config[key] = 0.0

    for outer_config in outer_configs:
        _repeat_changes(outer_config, real, text_config)
    for part in (*outer_configs, text_config):
        part.pop('quantization_config', None)  # the random weights are not quantised
        # transformers would look the padding token up in the embedding, which is now too small for it.
        part['pad_token_id'] = None
        for tower in _nested_configs(part, _TOWER_CONFIG_KEYS):
            hidden_sizes = (real['hidden_size'], text_config['hidden_size'])
            small_towers.reduce(tower, config, *hidden_sizes, native_kernels=native_kernels)
    if config.get('enable_audio_output'):
        # Megatron does not train the part of an Omni model that speaks, but transformers would build it at full size.
        config['enable_audio_output'] = False

    changes = []
    for key, name in _REPORTED_SIZES.items():
        if text_config[key] != real[key]:
            changes.append(f'{name} from {real[key]:,} to {text_config[key]:,}')
    return SmallConfig(config, stage_flags, changes + length_changes)


def _copy_all_but_weights(source_folder: Path, folder: Path) -> None:
    """Copy the tokenizer's and the processor's files, including small `.pt` files such as Qwen2.5-Omni's voices."""
    folder.mkdir()
    for path in source_folder.iterdir():
        if path.name.endswith(('.safetensors', '.bin', '.gguf', '.index.json')) or path.name.startswith('consolidated'):
            continue
        if path.is_file() and path.stat().st_size < MAX_COPIED_FILE_BYTES:
            shutil.copyfile(path, folder / path.name)


def _merge_configs(defaults: Json, written: Json) -> Json:
    """Return the `written` config with its missing keys taken from `defaults`, also in nested configs."""
    merged: Json = {}
    for key, default in defaults.items():
        # mcore-bridge reads this key from the file itself, where a nested default would override the written value.
        if key == 'tie_word_embeddings':
            continue
        if key.endswith('_config') and isinstance(default, dict):
            written_part = written.get(key, {})
            merged[key] = _merge_configs(default, written_part or {})
        else:
            merged[key] = written.get(key, default)
    return {**written, **merged}


def _nested_configs(config: Json, keys: tuple[str, ...]) -> Iterator[Json]:
    """Yield the configs that this config has under any of these keys."""
    for key in keys:
        if config.get(key) and isinstance(config[key], dict):
            yield config[key]


def _configs_down_to_text(config: Json) -> list[Json]:
    """Return the config and each config nested in it, down to the config of the language model."""
    nested = next(_nested_configs(config, _TEXT_CONFIG_KEYS), None)
    if nested is None:
        return [config]
    return [config, *_configs_down_to_text(nested)]


def _repeat_changes(outer_config: Json, real: Json, small: Json) -> None:
    """Update an outer config's copies of the language model's values. Qwen2.5-VL's published config has such copies."""
    for key, value in outer_config.items():
        if key in real and value == real[key]:
            outer_config[key] = small[key]
        elif key in small_width.ROPE_KEYS and isinstance(value, dict):
            for real_rope, small_rope in zip(
                small_width.rope_configs(real), small_width.rope_configs(small), strict=True
            ):
                _repeat_changes(value, real_rope, small_rope)


def _shorten_lengths(text_config: Json, real_max_length: int) -> list[str]:
    """Shorten each window or chunk that the real samples can cross, so that the small job's samples cross it too.

    A length that the real samples cannot cross stays. A fault beyond it would not affect the user's job.
    """
    places = [(text_config, key) for key in _LENGTH_KEYS]
    if text_config.get('use_sliding_window') is False:
        places.remove((text_config, 'sliding_window'))
    for rope_config in small_width.rope_configs(text_config):
        if rope_config.get('long_factor'):  # LongRoPE changes its factors at this length
            places += [(part, 'original_max_position_embeddings') for part in (rope_config, text_config)]

    changes = {}
    for part, key in places:
        length = part.get(key)
        if isinstance(length, int) and SHORT_LENGTH < length < real_max_length:
            part[key] = SHORT_LENGTH
            changes[key] = f'{key} from {length:,} to {SHORT_LENGTH}'
    return list(changes.values())


def wrap_token_ids() -> None:
    """Make the model take token ids modulo its vocabulary size, so that the real tokenizer and template still work."""
    from mcore_bridge.model import GPTModel
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding

    original_embed = LanguageModelEmbedding.forward
    original_postprocess = GPTModel._postprocess

    def embed_wrapped_ids(self: Model, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        return original_embed(self, input_ids.fmod(self.config.padded_vocab_size), *args, **kwargs)

    def postprocess_wrapped_labels(self: Model, *args: object, **kwargs: Any) -> Tensor:
        if kwargs['labels'] is not None and self.config.task_type == 'causal_lm':
            kwargs['labels'].fmod_(self.config.padded_vocab_size)  # `fmod` keeps the sign, so the label -100 stays
        return original_postprocess(self, *args, **kwargs)

    LanguageModelEmbedding.forward = embed_wrapped_ids
    GPTModel._postprocess = postprocess_wrapped_labels
