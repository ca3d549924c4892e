"""The reference's log-probabilities, found by what they were computed from: the weights and each pair's tokens."""

import json
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash

from swift_guard.cluster.barrier import gathered
from swift_guard.files import drafting
from swift_guard.log import logger
from swift_guard.upstream import Batch, Row, Trainer

FORMAT_VERSION = 1
KEYS = 'swift_guard_pairs'
Table = dict[str, tuple[float, float]]  # a pair's key -> its chosen and rejected answers

_ARITHMETIC_FLAGS = ('torch_dtype', 'rope_scaling', 'fp8_format', 'fp4_format', 'lora_alpha', 'use_rslora')
_NOT_ARITHMETIC = ('_name_or_path', 'transformers_version')


def _feed(digest: xxhash.xxh3_128, value: object) -> None:
    if isinstance(value, torch.Tensor):
        digest.update(f'{value.dtype}{tuple(value.shape)}'.encode())
        digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        _feed(digest, torch.tensor(value))
    elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        for each in value:
            _feed(digest, each)
    else:
        digest.update(repr(value).encode())


def _digest(named: Iterable[tuple[str, object]]) -> str:
    digest = xxhash.xxh3_128()
    for name, value in named:
        digest.update(name.encode())
        _feed(digest, value)
    return digest.hexdigest()


def _pair_key(pair: Batch) -> str:
    return _digest((name, pair[name]) for name in sorted(pair) if name.startswith(('chosen_', 'rejected_')))


@dataclass
class KeyedCollator:
    """Adds each pair's key to its batch, in the loader's workers."""

    collate: Callable[..., Batch]
    adds_keys: bool = True

    def __call__(self, rows: list[Row | list[Row]], **options: object) -> Batch:
        if not self.adds_keys:
            return self.collate(rows, **options)
        pairs = [pair for row in rows for pair in (row if isinstance(row, list) else [row])]
        keys = [_pair_key(pair) for pair in pairs]  # first: collating changes the rows
        return {**self.collate(rows, **options), KEYS: keys}


def reference_digest(trainer: Trainer) -> str:
    """Of the tensors that the ranks really hold. So another layout counts as another reference."""
    models = trainer.ref_models or trainer.unwrapped_models
    tensors = (item for model in models for item in (*model.named_parameters(), *model.named_buffers()))
    # With LoRA the reference is the policy without what is being trained.
    own = _digest((name, tensor) for name, tensor in tensors if not tensor.requires_grad or '.ref_adapter.' in name)
    config = {key: value for key, value in trainer.template.config.to_dict().items() if key not in _NOT_ARITHMETIC}
    flags = {name: getattr(trainer.args, name) for name in (*_ARITHMETIC_FLAGS, 'megatron_extra_kwargs')}
    return _digest([('weights', sorted(set(gathered(own)))), ('rest', json.dumps([config, flags], default=str))])


def file_name(reference: str) -> str:
    return f'reference_logps-{reference}.npz'


def read(path: Path) -> Table:
    """Empty if it cannot be used: everything in it can be computed again."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            if stored['format_version'] != FORMAT_VERSION:
                raise ValueError(f'its format is version {stored["format_version"]}')
            return dict(zip(stored['keys'].astype(str).tolist(), map(tuple, stored['logps'].tolist()), strict=True))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        logger.warning(f'Ignoring {path}: {error}')
        return {}


def write(path: Path, table: Table) -> None:
    keys, logps = np.array(list(table), dtype='S32'), np.array(list(table.values()), dtype=np.float32)
    with drafting(path) as draft, draft.open('wb') as file:
        np.savez(file, format_version=FORMAT_VERSION, keys=keys, logps=logps)
