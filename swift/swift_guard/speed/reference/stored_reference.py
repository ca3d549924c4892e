"""Store the reference's log-probabilities under digests of everything that they were computed from.

The file's name holds a digest of the reference model, and each pair's key is a digest of its encoded tokens. A changed
model or pair therefore finds no stored value, and is computed again. Any change to how the digests are computed makes
the files of earlier releases useless.
"""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash

from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.files import drafting
from swift_guard.log import logger
from swift_guard.upstream import Batch, Row, Trainer

FORMAT_VERSION = 1
PAIR_KEYS = 'swift_guard_pairs'  # the entry of a batch that lists the keys of its pairs

# A pair's key -> the log-probabilities of its chosen and its rejected response.
Table = dict[str, tuple[float, float]]

# These flags change the reference's output without changing its weights.
_FLAGS_THAT_CHANGE_OUTPUT = (
    'torch_dtype',
    'rope_scaling',
    'fp8_format',
    'fp4_format',
    'lora_alpha',
    'use_rslora',
    'megatron_extra_kwargs',
)
# These entries of the model's config do not change its output.
_IGNORED_CONFIG_KEYS = ('_name_or_path', 'transformers_version')


def _update_digest(digest: xxhash.xxh3_128, value: object) -> None:
    """Add a value to a digest. Tensors and arrays are hashed by their bytes, because their `repr` is abbreviated."""
    if isinstance(value, torch.Tensor):
        digest.update(f'{value.dtype}{tuple(value.shape)}'.encode())
        flat = value.detach().cpu().contiguous().view(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray):
        _update_digest(digest, torch.tensor(value))
    elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
        for item in value:  # the items may be tensors
            _update_digest(digest, item)
    else:
        digest.update(repr(value).encode())


def _digest(named_values: Iterable[tuple[str, object]]) -> str:
    digest = xxhash.xxh3_128()
    for name, value in named_values:
        digest.update(name.encode())
        _update_digest(digest, value)
    return digest.hexdigest()


def _pair_key(pair: Batch) -> str:
    """Return a digest of an encoded pair: the tokens, labels and media of both responses."""
    names = [name for name in sorted(pair) if name.startswith(('chosen_', 'rejected_'))]
    return _digest((name, pair[name]) for name in names)


@dataclass
class KeyedCollator:
    """A collator that adds each pair's key to the batch. The hashing thereby runs in the data loader's workers."""

    collate: Callable[..., Batch]
    adds_keys: bool = True

    def __call__(self, rows: list[Row | list[Row]], **options: object) -> Batch:
        """Collate the rows. With packing, each row is a list of pairs."""
        if not self.adds_keys:
            return self.collate(rows, **options)
        # Compute the keys first, because collating changes the rows.
        keys: list[str] = []
        for row in rows:
            if isinstance(row, list):
                keys.extend(map(_pair_key, row))
            else:
                keys.append(_pair_key(row))
        return {**self.collate(rows, **options), PAIR_KEYS: keys}


def _reference_tensors(trainer: Trainer) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield this rank's parameters and buffers of the reference, with their names."""
    # With LoRA there is no second model. The reference is then the policy without the tensors that are being trained.
    for model in trainer.ref_models or trainer.unwrapped_models:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not tensor.requires_grad or '.ref_adapter.' in name:
                yield name, tensor


def reference_digest(trainer: Trainer) -> str:
    """Return a digest of the reference's weights, config and flags. Every rank must call this.

    The digest covers the shards that the ranks really hold, so another parallel layout counts as another reference.
    """
    local_digest = _digest(_reference_tensors(trainer))
    full_config = trainer.template.config.to_dict()
    config = {key: value for key, value in full_config.items() if key not in _IGNORED_CONFIG_KEYS}
    flags = {name: getattr(trainer.args, name) for name in _FLAGS_THAT_CHANGE_OUTPUT}
    # Data-parallel replicas hold the same shards. The set keeps their number out of the digest.
    shard_digests = sorted(set(all_gather_objects(local_digest)))
    return _digest([('weights', shard_digests), ('rest', json.dumps([config, flags], default=str))])


def file_name(digest: str) -> str:
    return f'reference_logps-{digest}.npz'


def read(path: Path) -> Table:
    """Read the table of the reference's log-probabilities, by pair key.

    A missing or damaged file gives an empty table, because all its values can be computed again.
    """
    try:
        with np.load(path, allow_pickle=False) as stored:
            if stored['format_version'] != FORMAT_VERSION:
                raise ValueError(f'its format is version {stored["format_version"]}')
            keys = stored['keys'].astype(str).tolist()
            logps = map(tuple, stored['logps'].tolist())
            return dict(zip(keys, logps, strict=True))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        logger.warning(f"Ignoring {path}, which cannot be read ({error}). The reference's results are computed again.")
        return {}


def write(path: Path, table: Table) -> None:
    """Write the table of the reference's log-probabilities. The file is replaced only once the new one is complete."""
    keys = np.array(list(table), dtype='S32')  # a 128-bit digest has 32 hexadecimal digits
    logps = np.array(list(table.values()), dtype=np.float32)
    with drafting(path) as draft, draft.open('wb') as file:
        np.savez(file, format_version=FORMAT_VERSION, keys=keys, logps=logps)
