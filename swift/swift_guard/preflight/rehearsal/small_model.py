"""Shrink a model's config to a narrow and shallow model of the same architecture.

The numbers of heads and of experts stay the same, so the job's parallel layout stays valid. Start reading at
`write_config`. Its helpers change the config's dictionaries in place.
"""

import itertools
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from swift_guard.files import read_json
from swift_guard.preflight.job import ETP, FIRST, LAST, PP, TP, VPP, Job
from swift_guard.upstream import Config, Json, Model, Tensor

HIDDEN_SIZE = 64  # or the next multiple of it that the heads and TP divide
VOCABULARY_SIZE = 512
MAX_UNCHANGED_HIDDEN_SIZE = 4096  # see `_width_decides_head_size`
MAX_COPIED_FILE_BYTES = 256 << 20  # 256 MiB, for a file of the tokenizer or the processor
_FEW_LAYERS = 4  # a model with at most this many layers keeps all of them
_PATCHES_PER_IMAGE_TOKEN = 4

# The small sizes of the heads of linear attention and of multi-latent attention.
_SMALL_HEAD_SIZES = {
    'linear_key_head_dim': 8,
    'linear_value_head_dim': 8,
    'qk_rope_head_dim': 8,
    'qk_nope_head_dim': 16,
    'v_head_dim': 16,
    'q_lora_rank': 16,
    'kv_lora_rank': 16,
}
# The keys under which a multimodal config nests the config of its language model.
_TEXT_CONFIG_KEYS = ('text_config', 'llm_config', 'language_config', 'thinker_config')
# The sizes whose change the report shows, with the report's word for each.
_REPORTED_SIZES = {'num_hidden_layers': 'layers', 'hidden_size': 'hidden size', 'vocab_size': 'vocabulary'}


def write_config(job: Job, real_config: Config, folder: Path, *, native_kernels: bool) -> tuple[Job, list[str]]:
    """Create a model folder that has the shrunken config and the real tokenizer, but no weights yet.

    `real_config` is the config as transformers has loaded it, with its defaults filled in. Return the job that uses the
    new folder, and a description of each change for the report.
    """
    source_folder = Path(job['model'])
    _copy_all_but_weights(source_folder, folder)

    with_defaults = json.loads(real_config.to_json_string(use_diff=False))
    config = _merge_configs(with_defaults, read_json(source_folder / 'config.json') or {})
    config.pop('quantization_config', None)
    text_config = _text_config(config)
    original = dict(text_config)

    stage_flags = _reduce_depth(text_config, job)
    width_decides_head_size = _width_decides_head_size(config, text_config, native_kernels)
    _reduce_width(text_config, job, native_kernels, width_decides_head_size)
    for key, value in text_config.items():
        if 'dropout' in key and isinstance(value, float):
            text_config[key] = 0.0
    for tower_config in _tower_configs(config):
        _shrink_tower(tower_config, config, original['hidden_size'], text_config['hidden_size'])
    # transformers would look the padding token up in the embedding, which is now too small for it.
    config['pad_token_id'] = None
    text_config['pad_token_id'] = None
    (folder / 'config.json').write_text(json.dumps(config, indent=2))

    changes = []
    for key, name in _REPORTED_SIZES.items():
        if text_config[key] != original[key]:
            changes.append(f'{name} from {original[key]:,} to {text_config[key]:,}')
    return job.changed(model=str(folder), **stage_flags), changes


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
    merged = {**defaults, **written}
    for key, value in written.items():
        if key.endswith('_config') and value and defaults.get(key):
            merged[key] = _merge_configs(defaults[key], value)
    return merged


def _text_config(config: Json) -> Json:
    """Return the part of a config that describes the language model. For a text-only model, that is all of it."""
    for key in _TEXT_CONFIG_KEYS:
        if config.get(key):
            return _text_config(config[key])
    return config


def _tower_configs(config: Json) -> Iterator[Json]:
    """Yield the configs of the vision tower and the audio tower, wherever they are nested."""
    for key, value in config.items():
        if key in _TEXT_CONFIG_KEYS and value:
            yield from _tower_configs(value)
        elif key in ('vision_config', 'audio_config') and value:
            yield value


def _first_value(values: list[Any], default: Any) -> Any:
    """Return the first of these values that is set and not zero, or else `default`."""
    for value in values:
        if value:
            return value
    return default


def _reduce_depth(text_config: Json, job: Job) -> dict[str, int]:
    """Keep only the first few layers, and return the new values of the job's flags for uneven pipeline stages.

    The remaining layers include every kind of layer. They also end with the same kind, because MTP copies the last one.
    """
    layer_count = text_config['num_hidden_layers']
    if job['pipeline_model_parallel_layout'] or layer_count <= _FEW_LAYERS:
        return {}

    per_layer_lists = {}  # such as `layer_types`
    for key, value in text_config.items():
        if isinstance(value, list) and len(value) == layer_count:
            per_layer_lists[key] = value
    dense_layer_count = text_config.get('first_k_dense_replace') or 0
    is_dense = [index < dense_layer_count for index in range(layer_count)]
    layer_kinds = [str(properties) for properties in zip(is_dense, *per_layer_lists.values(), strict=True)]

    for depth, stage_flags in _depths_for_layout(job, layer_count):
        if not 2 <= depth < layer_count:
            continue
        if set(layer_kinds[:depth]) == set(layer_kinds) and layer_kinds[depth - 1] == layer_kinds[-1]:
            for key, values in per_layer_lists.items():
                text_config[key] = values[:depth]
            text_config['num_hidden_layers'] = depth
            return stage_flags
    return {}


class _Depth(NamedTuple):
    layers: int
    stage_flags: dict[str, int]  # the layers on the first and the last stage, if the job sets those flags


def _depths_for_layout(job: Job, layer_count: int) -> Iterator[_Depth]:
    """Yield numbers of layers that the job's pipeline stages can divide, starting with the smallest."""
    chunks_per_stage = job[VPP] or 1
    uneven_flags = [flag for flag in (FIRST, LAST) if job[flag]]
    even_stages = job[PP] - len(uneven_flags)

    # With these flags, the embedding or the loss takes the place of one layer.
    slot_flags = ('account_for_embedding_in_pipeline_split', 'account_for_loss_in_pipeline_split')
    non_layer_slots = len([flag for flag in slot_flags if job[flag]])
    min_layers_per_chunk = 2 if non_layer_slots else 1

    # An uneven stage gets from one to four more layers per chunk than the other stages, so that it stays uneven.
    for layers_per_chunk, extra_layers in itertools.product(range(min_layers_per_chunk, layer_count), range(1, 5)):
        stage_flags = dict.fromkeys(uneven_flags, (layers_per_chunk + extra_layers) * chunks_per_stage)
        layers_on_even_stages = even_stages * layers_per_chunk * chunks_per_stage
        yield _Depth(sum(stage_flags.values()) + layers_on_even_stages - non_layer_slots, stage_flags)


def _width_decides_head_size(config: Json, text_config: Json, native_kernels: bool) -> bool:
    """Return whether the small hidden size must equal the number of heads times the head size.

    The older multimodal models of transformers have no `head_dim`, and work the head size out from the hidden size.
    Native kernels get the real head size, so with them such a model keeps its real hidden size, unless that is too big.
    """
    is_multimodal = text_config is not config
    if not is_multimodal or 'head_dim' in text_config or 'qk_rope_head_dim' in text_config:
        return False
    return not native_kernels or text_config['hidden_size'] <= MAX_UNCHANGED_HIDDEN_SIZE


def _reduce_width(text_config: Json, job: Job, native_kernels: bool, width_decides_head_size: bool) -> None:
    """Reduce the hidden size, the MLP sizes and the vocabulary. Without native kernels, reduce the head sizes too."""
    heads = text_config['num_attention_heads']
    mlp_shards = math.lcm(job[TP], job[ETP])
    hidden_size = math.lcm(HIDDEN_SIZE, job[TP])
    if text_config['hidden_size'] % heads == 0:  # some configs insist that the heads divide the hidden size
        hidden_size = math.lcm(hidden_size, heads)

    if native_kernels:
        # The heads keep their real size, so that the job's own attention kernel runs.
        text_config['head_dim'] = text_config.get('head_dim') or text_config['hidden_size'] // heads
        # The kernels want each rank's part of a matrix to consist of complete tiles.
        tile_size = 128 if job['fp8_format'] or job['fp4_format'] else 16
        expert_mlp_size = tile_size * mlp_shards
        new_sizes = {'hidden_size': math.lcm(hidden_size, 128)}
    else:
        _reduce_head_size(text_config)
        expert_mlp_size = math.lcm(16, mlp_shards)
        new_sizes = {**_SMALL_HEAD_SIZES, 'hidden_size': hidden_size}
    if width_decides_head_size:
        new_sizes['hidden_size'] = text_config['hidden_size'] if native_kernels else heads * text_config['head_dim']

    new_sizes['vocab_size'] = VOCABULARY_SIZE
    for key in text_config:
        if 'intermediate_size' in key:
            new_sizes[key] = expert_mlp_size if 'moe' in key else 2 * expert_mlp_size

    for key, size in new_sizes.items():
        if isinstance(text_config.get(key), int) and text_config[key] > size:
            text_config[key] = size
    if 'qk_head_dim' in text_config:
        text_config['qk_head_dim'] = text_config['qk_nope_head_dim'] + text_config['qk_rope_head_dim']


def _reduce_head_size(text_config: Json) -> None:
    """Reduce `head_dim`, but keep at least eight dimensions for the rotary embedding."""
    rope_configs = [text_config[key] for key in ('rope_parameters', 'rope_scaling') if text_config.get(key)]
    rotary_fractions = [part.get('partial_rotary_factor') for part in (*rope_configs, text_config)]
    rotary_fraction = _first_value(rotary_fractions, default=1)

    real_size = text_config.get('head_dim') or text_config['hidden_size'] // text_config['num_attention_heads']
    if 'qk_rope_head_dim' in text_config:  # in multi-latent attention, `head_dim` is only the rotated part
        small_size = _SMALL_HEAD_SIZES['qk_rope_head_dim']
    else:
        small_size = max(16, round(8 / rotary_fraction))
    head_size = min(real_size, small_size)
    text_config['head_dim'] = head_size

    for rope_config in rope_configs:
        if 'mrope_section' in rope_config and head_size != real_size:
            # The sections for time, height and width must add up to the number of rotary frequencies.
            frequencies = int(head_size * rotary_fraction) // 2
            rope_config['mrope_section'] = [frequencies - 2, 1, 1]


def _shrink_tower(tower_config: Json, config: Json, real_hidden_size: int, small_hidden_size: int) -> None:
    """Reduce a vision or audio tower to one narrow layer. The two hidden sizes are those of the language model."""
    head_counts = [tower_config.get(key) for key in ('num_heads', 'num_attention_heads', 'encoder_attention_heads')]
    heads = _first_value(head_counts, default=1)
    width_keys = [key for key in ('embed_dim', 'd_model', 'hidden_size') if key in tower_config]
    width_key = _first_value(width_keys, default='')
    four_per_head = 4 * heads
    small_width = min(tower_config.get(width_key, four_per_head), four_per_head)

    merged_patch_width = _PATCHES_PER_IMAGE_TOKEN * small_width
    if config.get('out_hidden_size') == _PATCHES_PER_IMAGE_TOKEN * tower_config.get(width_key, 0):
        config['out_hidden_size'] = merged_patch_width

    for key, value in tower_config.items():
        if key == width_key:
            tower_config[key] = small_width
        elif key in ('depth', 'num_hidden_layers', 'encoder_layers'):
            tower_config[key] = 1
        elif key == 'layer_types' and value:
            tower_config[key] = value[-1:]
        elif key.endswith('_indexes') and value:  # the numbers of layers that have a special role
            tower_config[key] = [0]
        elif key in ('intermediate_size', 'encoder_ffn_dim'):
            # Llama 4's projector takes this size for the width of the merged patches.
            tower_config[key] = min(value, merged_patch_width)
        elif key in ('out_hidden_size', 'hidden_size', 'output_dim') and value == real_hidden_size:
            tower_config[key] = small_hidden_size  # the tower's output goes into the language model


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
