"""What makes two starts the same job: the weights that it began with, its data and its recipe."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_guard.checkpoint import completion
from swift_guard.errors import SwiftGuardError

Flags = Mapping[str, Any]

ORIGIN = ('model', 'mcore_model', 'adapters', 'mcore_adapter')
_DATA = ('dataset', 'cached_dataset')
# Layout, logging and saving may change between starts.
_RECIPE = (
    *_DATA,
    *('split_dataset_ratio', 'data_seed', 'dataset_shuffle', 'train_dataloader_shuffle', 'streaming', 'columns'),
    *('group_by_length', 'packing', 'packing_length', 'max_length', 'truncation_strategy', 'template', 'system'),
    *('model_type', 'task_type', 'tuner_type', 'lora_rank', 'lora_alpha', 'mtp_num_layers', 'freeze_parameters'),
    *('rlhf_type', 'beta', 'loss_type', 'loss_scale', 'seed', 'global_batch_size', 'train_iters', 'num_train_epochs'),
    *('optimizer', 'lr', 'min_lr', 'lr_decay_style', 'lr_warmup_iters', 'lr_warmup_fraction', 'weight_decay'),
)
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16

current: dict[str, Any] | None = None  # rank 0's `describe`, saved with each checkpoint


def _digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open('rb') as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def describe(origin: Flags, flags: Flags) -> dict[str, Any]:
    """Beyond args.json, in which a resume replaces the origin with the checkpoint."""
    names = (str(name).partition('#')[0] for flag in _DATA for name in flags[flag])
    return {'origin': dict(origin), 'files': {name: _digest(Path(name)) for name in names if os.path.isfile(name)}}


def _comparable(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_comparable(each) for each in value] or None
    if isinstance(value, str) and os.path.exists(value):
        return os.path.realpath(value)
    return value


def _differences(saved_flags: Flags, saved: Flags | None, flags: Flags, now: Flags) -> list[str]:
    """`saved` is None for a checkpoint of stock's, whose origin is known only if it was not itself resumed."""
    origin = saved['origin'] if saved else saved_flags if saved_flags.get('finetune') else {}
    pairs = [(name, origin[name], now['origin'][name]) for name in ORIGIN if name in origin]
    pairs += [(name, saved_flags[name], flags[name]) for name in _RECIPE if name in saved_flags and name in flags]
    found = [f'--{name} was {old} and is {new}' for name, old, new in pairs if _comparable(old) != _comparable(new)]
    files = saved['files'] if saved else {}
    return found + [f'{name} has changed' for name, digest in now['files'].items() if files.get(name, digest) != digest]


def require_same(checkpoint: Path, flags: Flags) -> None:
    saved_flags, marker = completion.read_json(checkpoint / 'args.json') or {}, completion.marker(checkpoint) or {}
    if current and (found := _differences(saved_flags, marker.get('job'), flags, current)):
        raise SwiftGuardError(
            f'{checkpoint} is from a different job: {"; ".join(found)}. Give this one its own --output_dir. To carry '
            'on from that checkpoint all the same, unset SWIFT_GUARD_RESUME and name it, with --finetune false.'
        )
