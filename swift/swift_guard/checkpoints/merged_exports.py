"""Recognise a model that `swift export --merge_lora true` has written, and read a few of its values.

`swift export` and `megatron export` both copy the training's args.json, and record nothing of their own. Only the
safetensors header tells them apart. transformers writes metadata there, and Megatron's bridge writes none.
"""

import json
from pathlib import Path
from typing import NamedTuple

from swift_guard.audit.saved import SavedFolder
from swift_guard.audit.unknown import Unknown
from swift_guard.files import read_json
from swift_guard.run.safetensors_headers import MAX_HEADER_BYTES, MAX_INDEX_BYTES, MODEL_FILE

_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_METADATA = b'{"__metadata__"'  # safetensors writes this key first
_SAMPLE_BYTES = 4096  # 2,048 values in bf16. LoRA changes every row of a matrix, so the first values are enough


class Sample(NamedTuple):
    """The first values of a tensor. For fused experts, these belong to the first expert."""

    dtype: str
    row_length: int
    data: bytes


def is_from_transformers(save: SavedFolder) -> bool:
    """Return whether transformers has written this folder's model."""
    path = min(save.path.glob('model*.safetensors'), default=None)
    if path is None or not path.is_file():
        return False
    with path.open('rb') as file:
        file.seek(_LENGTH_BYTES)
        return file.read(len(_METADATA)) == _METADATA


def read_samples(model: SavedFolder, names: list[str]) -> dict[str, Sample]:
    """Return a sample of each of these tensors. A tensor whose shard is missing is left out."""
    shards = dict.fromkeys(names, MODEL_FILE)
    if not model.has(MODEL_FILE):
        index = read_json(model.path / f'{MODEL_FILE}.index.json', MAX_INDEX_BYTES) or {}
        shards = {name: index['weight_map'][name] for name in names}

    samples = {}
    for shard in set(shards.values()):
        path = model.path / shard
        if path.is_file():
            samples.update(_read_shard(path, [name for name in names if shards[name] == shard]))
    return samples


def _read_shard(path: Path, names: list[str]) -> dict[str, Sample]:
    samples = {}
    with path.open('rb') as file:
        header_length = min(int.from_bytes(file.read(_LENGTH_BYTES), 'little'), MAX_HEADER_BYTES)
        try:
            header = json.loads(file.read(header_length))
            for name in names:
                entry = header[name]
                start, end = entry['data_offsets']
                file.seek(_LENGTH_BYTES + header_length + start)
                data = file.read(max(0, min(end - start, _SAMPLE_BYTES)))
                if data:
                    samples[name] = Sample(entry['dtype'], entry['shape'][-1], data)
        except (ValueError, RecursionError, LookupError, TypeError):
            raise Unknown(f'{path} is damaged') from None
    return samples


def have_same_values(first: Sample | None, second: Sample | None) -> bool | None:
    """Return whether two tensors begin with the same values, or None if they are stored in different ways."""
    if first is None or second is None:
        return None
    if first.dtype != second.dtype or first.row_length != second.row_length:
        return None
    # One model may store each expert separately, so one sample can be shorter than the other.
    return first.data.startswith(second.data) or second.data.startswith(first.data)
