"""What makes two starts the same job: the weights that it began with, its data and its recipe."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import changeable
from swift_guard.files import read_json, sample
from swift_guard.run import completion
from swift_guard.upstream import Flags, Json, swift

ORIGIN = ('model', 'mcore_model', 'adapters', 'mcore_adapter')
_DATA = ('dataset', 'cached_dataset')
# What is compared for a checkpoint that does not hold its command: stock's, and an earlier swift-guard's.
_RECIPE = (
    *_DATA,
    *('split_dataset_ratio', 'data_seed', 'dataset_shuffle', 'train_dataloader_shuffle', 'streaming', 'columns'),
    *('group_by_length', 'packing', 'packing_length', 'max_length', 'truncation_strategy', 'template', 'system'),
    *('model_type', 'task_type', 'tuner_type', 'lora_rank', 'lora_alpha', 'mtp_num_layers', 'freeze_parameters'),
    *('rlhf_type', 'beta', 'loss_type', 'loss_scale', 'seed', 'global_batch_size', 'train_iters', 'num_train_epochs'),
    *('optimizer', 'lr', 'min_lr', 'lr_decay_style', 'lr_warmup_iters', 'lr_warmup_fraction', 'weight_decay'),
    *('lr_decay_iters', 'adam_beta1', 'adam_beta2', 'adam_eps', 'clip_grad'),
)
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16
_DATA_FILE = re.compile(
    r'(?!cache-|tmp|\.|dataset_infos?\.|state\.).*\.(jsonl?|[ct]sv|parquet|arrow|txt|tar|gz|zst|xz|bz2|zip)',
    re.IGNORECASE,
)
MAX_ENTRIES, MAX_FILES_READ = 100_000, 64

current: Json | None = None  # rank 0's `describe`, saved with each checkpoint


def _digest(path: Path) -> str:
    size = path.stat().st_size
    starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
    return hashlib.sha256(str(size).encode() + sample(path, starts, _SAMPLE_BYTES)).hexdigest()[:16]


def _data_files(folder: Path, output_dir: Path) -> Iterator[Path]:
    """Not what jobs and `datasets` write beside the data."""
    entries = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != '.' and Path(parent, name).resolve() != output_dir)
        yield from (filter(Path.is_file, (Path(parent, name) for name in sorted(files) if _DATA_FILE.fullmatch(name))))
        if (entries := entries + len(files) + len(folders)) > MAX_ENTRIES:
            return


def _folder_digest(folder: Path, output_dir: Path) -> str:
    files = list(_data_files(folder, output_dir))
    listing = [(str(path.relative_to(folder)), path.stat().st_size) for path in files]
    contents = [_digest(path) for path in files[:: -(-len(files) // MAX_FILES_READ) or 1]]
    return hashlib.sha256(ascii((listing, contents)).encode()).hexdigest()[:16]


def given(args: Any) -> Json:
    """The flags that must not change, where the command sets them to other than their default."""
    found = {}
    for field in dataclasses.fields(args):
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(args, field.name, default)
        if value != default and field.name not in ORIGIN and not changeable.flag(field.name):
            found[field.name] = swift.utils.check_json_format(value)
    return found


def describe(origin: Flags, flags: Flags, command: Flags | None = None) -> Json:
    """Beyond args.json, in which a resume replaces the origin with the checkpoint."""
    names = [str(name).partition('#')[0] for flag in _DATA for name in flags[flag]]
    names += [folder for name in names if not os.path.exists(name) and (folder := name.rpartition(':')[0])]  # a subset
    output_dir = Path(flags.get('output_dir') or 'megatron_output').resolve()
    files = {name: _digest(Path(name)) for name in names if os.path.isfile(name)}
    files.update({name: _folder_digest(Path(name), output_dir) for name in names if os.path.isdir(name)})
    fixed = {each.name: each.get() for each in settings.ALL if each not in changeable.SETTINGS}
    return {'origin': dict(origin), 'files': files, 'flags': command, 'settings': fixed}


def _comparable(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_comparable(each) for each in value] or None
    if isinstance(value, str) and os.path.exists(value):
        return os.path.realpath(value)
    return value


def _differences(saved_flags: Flags, saved: Flags | None, flags: Flags, now: Flags) -> list[str]:
    """`saved` is None for a checkpoint of stock's, whose origin is known only if it was not itself resumed."""
    origin = saved['origin'] if saved else saved_flags if saved_flags.get('finetune') else {}
    pairs = [(name, origin[name], now['origin'][name]) for name in ORIGIN if name in origin]
    names: Iterable[str] = _RECIPE
    if saved and saved.get('flags') is not None and now['flags'] is not None:
        # A flag counts if the command has changed it, and to another effect.
        before, after = saved['flags'], now['flags']
        names = sorted({*_RECIPE, *(name for name in {*before, *after} if before.get(name) != after.get(name))})
    pairs += [(name, saved_flags[name], flags[name]) for name in names if name in saved_flags and name in flags]
    found = [f'--{name} was {old} and is {new}' for name, old, new in pairs if _comparable(old) != _comparable(new)]
    for name, old in (saved or {}).get('settings', {}).items():
        if (new := now['settings'].get(name, old)) != old:
            found.append(f'{name} was {old} and is {new}')
    files = saved['files'] if saved else {}
    return found + [f'{name} has changed' for name, digest in now['files'].items() if files.get(name, digest) != digest]


def require_same(checkpoint: Path, flags: Flags) -> None:
    saved_flags, marker = read_json(checkpoint / 'args.json') or {}, completion.marker(checkpoint) or {}
    if current and (found := _differences(saved_flags, marker.get('job'), flags, current)):
        raise SwiftGuardError(
            f'{checkpoint} is from a different job: {"; ".join(found)}. Give this one its own --output_dir. To carry '
            'on from that checkpoint all the same, unset SWIFT_GUARD_RESUME and name it, with --finetune false.'
        )
