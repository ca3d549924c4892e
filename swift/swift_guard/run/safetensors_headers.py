"""Read the names, dtypes and shapes of saved tensors, without reading their values."""

import json
from pathlib import Path
from typing import NamedTuple

from swift_guard.files import read_json

MODEL_FILE = 'model.safetensors'
ADAPTER_FILE = 'adapter_model.safetensors'

MAX_INDEX_BYTES = 256 << 20  # 256 MiB. The index of a model with 1T parameters has about 20 MB
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.

Shapes = dict[str, tuple[int, ...]]  # by the tensor's name
# During a background save: what its files will hold, by their folder joined with MODEL_FILE or ADAPTER_FILE.
being_written: dict[Path, Shapes] = {}


class Unreadable(Exception):
    """The headers are missing or damaged. The message names the file, and has no full stop."""


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors spells it, such as BF16
    shape: tuple[int, ...]


def read_headers(folder: Path, file_name: str = MODEL_FILE) -> dict[str, TensorHeader]:
    """Return each tensor's header. Like transformers, prefer a single file to an index of shards."""
    if (folder / file_name).is_file():
        return _read_file(folder / file_name)
    headers = {}
    for shard in set(_read_index(folder, file_name).values()):
        headers.update(_read_file(folder / shard))
    return headers


def read_shapes(folder: Path, file_name: str = MODEL_FILE) -> Shapes:
    """Return each tensor's shape. During a save, this works before the files have been written."""
    if folder / file_name in being_written:
        return being_written[folder / file_name]
    return {name: header.shape for name, header in read_headers(folder, file_name).items()}


def read_names(folder: Path, file_name: str = MODEL_FILE) -> set[str]:
    """Return the tensors' names. If the weights are sharded, only their index is read."""
    if folder / file_name in being_written:
        return set(being_written[folder / file_name])
    if (folder / file_name).is_file():
        return set(_read_file(folder / file_name))
    return set(_read_index(folder, file_name))


def _read_index(folder: Path, file_name: str) -> dict[str, str]:
    """Return the shard of each tensor."""
    path = folder / f'{file_name}.index.json'
    index = read_json(path, MAX_INDEX_BYTES)
    if index is None:
        raise Unreadable(f'{folder} has no {file_name}')
    shards = index.get('weight_map')
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise Unreadable(f'{path} is damaged')
    return shards


def _read_file(path: Path) -> dict[str, TensorHeader]:
    if not path.is_file():
        raise Unreadable(f'{path} is missing')
    with path.open('rb') as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), 'little')
        if length > MAX_HEADER_BYTES:
            raise Unreadable(f'{path} is damaged')
        text = file.read(length)
    try:
        entries = json.loads(text)
        entries.pop('__metadata__', None)
        return {name: TensorHeader(entry['dtype'], tuple(entry['shape'])) for name, entry in entries.items()}
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise Unreadable(f'{path} is damaged') from None
