"""A narrow, shallow model of the same architecture, with the same heads and experts."""

import itertools
import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_guard.files import read_json
from swift_guard.preflight.job import ETP, FIRST, LAST, PP, TP, VPP, Job
from swift_guard.upstream import Config, Json, Model, Tensor

HIDDEN, VOCABULARY, MAX_KEPT_WIDTH, MAX_COPIED_BYTES = 64, 512, 4096, 256 << 20
_HEAD_SIZES = {
    **dict.fromkeys(('linear_key_head_dim', 'linear_value_head_dim', 'qk_rope_head_dim'), 8),
    **dict.fromkeys(('qk_nope_head_dim', 'v_head_dim', 'q_lora_rank', 'kv_lora_rank'), 16),
}
_MERGED_PATCHES = 4  # into one token
_TEXT_PARTS = ('text_config', 'llm_config', 'language_config', 'thinker_config')


def _merged(defaults: Json, written: Json) -> Json:
    parts = [key for key in written if key.endswith('_config') and written[key] and defaults.get(key)]
    return {**defaults, **written, **{key: _merged(defaults[key], written[key]) for key in parts}}


def _text_part(config: Json) -> Json:
    return next((_text_part(config[key]) for key in _TEXT_PARTS if config.get(key)), config)


def _towers(config: Json) -> Iterator[Json]:
    for key, value in config.items():
        if key in _TEXT_PARTS and value:
            yield from _towers(value)
        elif key in ('vision_config', 'audio_config') and value:
            yield value


def _depths(job: Job, layers: int) -> Iterator[tuple[int, dict[str, int]]]:
    """Depths that the job's stages divide, each with its flags for uneven stages."""
    chunks, uneven = job[VPP] or 1, [name for name in (FIRST, LAST) if job[name]]
    counted = job['account_for_embedding_in_pipeline_split'] + job['account_for_loss_in_pipeline_split']
    for each, extra in itertools.product(range(1 + bool(counted), layers), range(1, 5)):
        sizes = dict.fromkeys(uneven, (each + extra) * chunks)
        yield sum(sizes.values()) + (job[PP] - len(uneven)) * each * chunks - counted, sizes


def _shallow(text: Json, job: Job) -> dict[str, int]:
    """Keeps every kind of layer, and the kind of the last, which MTP copies."""
    layers = text['num_hidden_layers']
    by_layer = {key: value for key, value in text.items() if isinstance(value, list) and len(value) == layers}
    dense = [index < (text.get('first_k_dense_replace') or 0) for index in range(layers)]
    kinds = [str(kind) for kind in zip(dense, *by_layer.values(), strict=True)]
    if job['pipeline_model_parallel_layout'] or layers <= 4:
        return {}
    for depth, sizes in _depths(job, layers):
        if 2 <= depth < layers and kinds[depth - 1] == kinds[-1] and set(kinds[:depth]) == set(kinds):
            text.update({key: value[:depth] for key, value in by_layer.items()}, num_hidden_layers=depth)
            return sizes
    return {}


def _narrow_heads(text: Json) -> None:
    ropes = [text[key] for key in ('rope_parameters', 'rope_scaling') if text.get(key)]
    rotated = next(filter(None, (each.get('partial_rotary_factor') for each in (*ropes, text))), 1)
    size = text.get('head_dim') or text['hidden_size'] // text['num_attention_heads']
    latent = 'qk_rope_head_dim' in text  # there head_dim is the rotated part
    text['head_dim'] = min(size, _HEAD_SIZES['qk_rope_head_dim'] if latent else max(16, round(8 / rotated)))
    for rope in ropes:
        if 'mrope_section' in rope and text['head_dim'] != size:
            rope['mrope_section'] = [int(text['head_dim'] * rotated) // 2 - 2, 1, 1]


def _narrow(text: Json, job: Job, for_kernels: bool, keep_width: bool) -> None:
    heads, shards = text['num_attention_heads'], math.lcm(job[TP], job[ETP])
    # Some configs insist that the heads divide the width.
    hidden = math.lcm(HIDDEN, job[TP], heads if text['hidden_size'] % heads == 0 else 1)
    if for_kernels:  # which want each rank's matrices in whole tiles
        text['head_dim'] = text.get('head_dim') or text['hidden_size'] // heads
        tile = 128 if job['fp8_format'] or job['fp4_format'] else 16
        ffn, sizes = tile * shards, {'hidden_size': text['hidden_size'] if keep_width else math.lcm(hidden, 128)}
    else:
        _narrow_heads(text)
        ffn, sizes = (
            math.lcm(16, shards),
            {**_HEAD_SIZES, 'hidden_size': heads * text['head_dim'] if keep_width else hidden},
        )
    sizes['vocab_size'] = VOCABULARY
    sizes.update({key: ffn if 'moe' in key else 2 * ffn for key in text if 'intermediate_size' in key})
    text.update({key: size for key, size in sizes.items() if isinstance(text.get(key), int) and text[key] > size})
    if 'qk_head_dim' in text:
        text['qk_head_dim'] = text['qk_nope_head_dim'] + text['qk_rope_head_dim']


def _shrink_tower(tower: Json, whole: Json, hidden_before: int, hidden: int) -> None:
    heads = next(filter(None, map(tower.get, ('num_heads', 'num_attention_heads', 'encoder_attention_heads'))), 1)
    width = next((key for key in ('embed_dim', 'd_model', 'hidden_size') if key in tower), '')
    narrow = min(tower.get(width, 4 * heads), 4 * heads)
    if whole.get('out_hidden_size') == _MERGED_PATCHES * tower.get(width, 0):
        whole['out_hidden_size'] = _MERGED_PATCHES * narrow
    for key, value in tower.items():
        if key == width:
            tower[key] = narrow
        elif key in ('depth', 'num_hidden_layers', 'encoder_layers'):
            tower[key] = 1
        elif key == 'layer_types' and value:
            tower[key] = value[-1:]
        elif key.endswith('_indexes') and value:
            tower[key] = [0]
        elif key in ('intermediate_size', 'encoder_ffn_dim'):
            tower[key] = min(value, _MERGED_PATCHES * narrow)  # Llama 4's projector takes this for their width
        elif key in ('out_hidden_size', 'hidden_size', 'output_dim') and value == hidden_before:
            tower[key] = hidden


def _holds_weights(path: Path) -> bool:
    """Not a small `.pt` file beside them, such as Qwen2.5-Omni's voices."""
    return path.name.endswith(('.safetensors', '.bin', '.gguf', '.index.json')) or path.name.startswith('consolidated')


def write_config(job: Job, loaded: Config, folder: Path, *, for_kernels: bool) -> tuple[Job, list[str]]:
    """With the tokenizer's and the processor's files. `loaded` is the real config, with its defaults filled in."""
    source = Path(job['model'])
    folder.mkdir()
    for path in source.iterdir():
        if path.is_file() and not _holds_weights(path) and path.stat().st_size < MAX_COPIED_BYTES:
            shutil.copyfile(path, folder / path.name)
    config = _merged(json.loads(loaded.to_json_string(use_diff=False)), read_json(source / 'config.json') or {})
    config.pop('quantization_config', None)
    text = _text_part(config)
    before = dict(text)
    uneven_stages = _shallow(text, job)
    # transformers' older multimodal models work out the head size from the width.
    derives_heads = text is not config and 'head_dim' not in text and 'qk_rope_head_dim' not in text
    _narrow(text, job, for_kernels, derives_heads and (not for_kernels or text['hidden_size'] <= MAX_KEPT_WIDTH))
    text.update({key: 0.0 for key, value in text.items() if 'dropout' in key and isinstance(value, float)})
    for tower in _towers(config):
        _shrink_tower(tower, config, before['hidden_size'], text['hidden_size'])
    for part in (config, text):
        part['pad_token_id'] = None  # transformers would look for it in the embedding
    (folder / 'config.json').write_text(json.dumps(config, indent=2))
    names = {'num_hidden_layers': 'layers', 'hidden_size': 'width', 'vocab_size': 'vocabulary'}
    changes = [f'{name} {before[key]:,} to {text[key]:,}' for key, name in names.items() if before[key] != text[key]]
    return job.changed(model=str(folder), **uneven_stages), changes


def fold_the_vocabulary() -> None:
    """Token ids wrap around inside the model, so the real tokenizer and template can stay as they are."""
    from mcore_bridge.model import GPTModel
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding

    embed, predict = LanguageModelEmbedding.forward, GPTModel._postprocess

    def folded_embed(self: Model, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        return embed(self, input_ids.fmod(self.config.padded_vocab_size), *args, **kwargs)

    def folded_predict(self: Model, *args: object, **kwargs: Any) -> Tensor:
        if kwargs['labels'] is not None and self.config.task_type == 'causal_lm':
            kwargs['labels'].fmod_(self.config.padded_vocab_size)  # -100 stays
        return predict(self, *args, **kwargs)

    LanguageModelEmbedding.forward, GPTModel._postprocess = folded_embed, folded_predict
