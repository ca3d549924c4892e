"""Decide whether a checkpoint belongs to the job that is about to resume from it.

Two launches are the same job if they have the same initial weights, data, flags and settings, except for those in
changeable.py. `describe` collects what args.json does not show. Each completion marker stores that description, and
`require_same_job` compares it with the current one.
"""

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.checkpoints import changeable
from swift_guard.files import read_json, sample
from swift_guard.run import completion
from swift_guard.upstream import Flags, Json, swift

# The flags that name the weights with which the job began.
ORIGIN_FLAGS = ('model', 'mcore_model', 'adapters', 'mcore_adapter')
_DATASET_FLAGS = ('dataset', 'cached_dataset')
# These flags are always compared. They are the only ones compared for a checkpoint that does not record its command,
# such as one from unpatched ms-swift or from an earlier swift-guard.
_RECIPE_FLAGS = (
    # The samples and their order
    *_DATASET_FLAGS, 'split_dataset_ratio', 'data_seed', 'dataset_shuffle', 'train_dataloader_shuffle', 'streaming',
    'columns', 'group_by_length',
    # How samples become tokens
    'packing', 'packing_length', 'max_length', 'truncation_strategy', 'template', 'system',
    # What is trained
    'model_type', 'task_type', 'tuner_type', 'lora_rank', 'lora_alpha', 'mtp_num_layers', 'freeze_parameters',
    # The loss and the length of the run
    'rlhf_type', 'beta', 'loss_type', 'loss_scale', 'seed', 'global_batch_size', 'train_iters', 'num_train_epochs',
    # The optimizer
    'optimizer', 'lr', 'min_lr', 'lr_decay_style', 'lr_warmup_iters', 'lr_warmup_fraction', 'weight_decay',
    'lr_decay_iters', 'adam_beta1', 'adam_beta2', 'adam_eps', 'clip_grad',
)  # fmt: skip

# A file of up to 256 blocks of 64 KiB, which is 16 MiB, is hashed in full. A larger file is hashed by about that many
# evenly spaced blocks. Saved checkpoints hold such digests, so changing one of these limits would stop their resumes.
_BLOCKS_PER_FILE = 256
_BLOCK_BYTES = 64 * 1024
_MAX_FILES_READ = 64  # Per dataset folder. The other files are compared by name and size.
_MAX_FOLDER_ENTRIES = 100_000  # The search of a dataset folder ends after this many files and subfolders.

# The names of data files. The lookahead excludes hidden and temporary files, and those that `datasets` writes.
_DATA_FILE = re.compile(
    r'(?!cache-|tmp|\.|dataset_infos?\.|state\.).*\.(jsonl?|[ct]sv|parquet|arrow|txt|tar|gz|zst|xz|bz2|zip)',
    re.IGNORECASE,
)

# The result of `describe` for this job, which is saved with each checkpoint. Only rank 0 has it.
current: Json | None = None


# Describing a job


def non_default_flags(args: Any) -> Json:
    """Return the flags that must not change on a resume, and that the command sets to other than their default."""
    flags = {}
    for field in dataclasses.fields(args):
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = getattr(args, field.name, default)
        if value != default and field.name not in ORIGIN_FLAGS and not changeable.flag_may_change(field.name):
            flags[field.name] = swift.utils.check_json_format(value)
    return flags


def describe(origin: Flags, flags: Flags, command: Flags | None = None) -> Json:
    """Return the facts about a job that its args.json does not show.

    Args:
        origin: The values of `ORIGIN_FLAGS`. In args.json, a resume replaces them with the checkpoint.
        flags: All of the job's flags.
        command: The result of `non_default_flags`, from before upstream derived any values.
    """
    paths = _dataset_paths(flags)
    output_dir = Path(flags.get('output_dir') or 'megatron_output').resolve()
    digests = {}
    for path in paths:
        if os.path.isfile(path):
            digests[path] = _file_digest(Path(path))
    for path in paths:
        if os.path.isdir(path):
            digests[path] = _folder_digest(Path(path), output_dir)

    fixed_settings = {setting.name: setting.get() for setting in settings.ALL if setting not in changeable.SETTINGS}
    return {'origin': dict(origin), 'files': digests, 'flags': command, 'settings': fixed_settings}


def _dataset_paths(flags: Flags) -> list[str]:
    """Return what may be local paths in the dataset flags. Upstream's syntax is `PATH[:SUBSET][#COUNT]`."""
    names = []
    for flag in _DATASET_FLAGS:
        for dataset in flags[flag]:
            names.append(str(dataset).partition('#')[0])

    without_subset = []
    for name in names:
        folder = name.rpartition(':')[0]
        if folder and not os.path.exists(name):
            without_subset.append(folder)
    return names + without_subset


def _file_digest(path: Path) -> str:
    size = path.stat().st_size
    offsets = range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE))
    return hashlib.sha256(str(size).encode() + sample(path, offsets, _BLOCK_BYTES)).hexdigest()[:16]


def _folder_digest(folder: Path, output_dir: Path) -> str:
    """Hash the names and sizes of all data files in a folder, and the content of some evenly spaced ones."""
    files = list(_data_files(folder, output_dir))
    listing = [(str(path.relative_to(folder)), path.stat().st_size) for path in files]
    stride = max(1, math.ceil(len(files) / _MAX_FILES_READ))
    contents = [_file_digest(path) for path in files[::stride]]
    return hashlib.sha256(ascii((listing, contents)).encode()).hexdigest()[:16]


def _data_files(folder: Path, output_dir: Path) -> Iterator[Path]:
    """Yield a folder's data files in a fixed order. Leave out what jobs and `datasets` write beside the data."""
    num_entries = 0
    for parent, subfolders, files in os.walk(folder):
        # os.walk enters only the subfolders that stay in this list.
        visible = [name for name in subfolders if not name.startswith('.')]
        subfolders[:] = sorted(name for name in visible if Path(parent, name).resolve() != output_dir)

        for name in sorted(files):
            if _DATA_FILE.fullmatch(name) and Path(parent, name).is_file():
                yield Path(parent, name)

        num_entries += len(files) + len(subfolders)
        if num_entries > _MAX_FOLDER_ENTRIES:
            return


# Comparing two jobs. `saved_flags` and `flags` are the contents of args.json, then and now. `saved_job` and `job` are
# the results of `describe`. `saved_job` is empty for a checkpoint from unpatched ms-swift.


def require_same_job(checkpoint: Path, flags: Flags) -> None:
    """Raise if the checkpoint was saved by a different job than the one with these flags."""
    saved_flags = read_json(checkpoint / 'args.json') or {}
    marker = completion.marker(checkpoint) or {}
    if not current:
        return

    differences = _differences(saved_flags, marker.get('job') or {}, flags, current)
    if differences:
        raise SwiftGuardError(
            f'{checkpoint} is from a different job: {"; ".join(differences)}. Undo these changes to resume, or give '
            'this job its own --output_dir to start at step 0. To continue from that checkpoint with the changes, '
            'unset SWIFT_GUARD_RESUME, and pass --mcore_model CHECKPOINT (with LoRA, --mcore_adapter) and '
            '--finetune false.'
        )


def _differences(saved_flags: Flags, saved_job: Flags, flags: Flags, job: Flags) -> list[str]:
    """Describe each difference between the saved job and the current one."""
    differences = []

    def compare_flag(name: str, old: object, new: object) -> None:
        if _comparable(old) != _comparable(new):
            differences.append(f'--{name} was {old} and is {new}')

    saved_origin = _saved_origin(saved_flags, saved_job)
    for name in ORIGIN_FLAGS:
        if name in saved_origin:
            compare_flag(name, saved_origin[name], job['origin'][name])

    for name in _flags_to_compare(saved_job, job):
        if name in saved_flags and name in flags:
            compare_flag(name, saved_flags[name], flags[name])

    for name, old in saved_job.get('settings', {}).items():
        new = job['settings'].get(name, old)
        if new != old:
            differences.append(f'{name} was {old} and is {new}')

    saved_digests = saved_job['files'] if saved_job else {}
    for path, digest in job['files'].items():
        if path in saved_digests and saved_digests[path] != digest:
            differences.append(f'{path} has changed')
    return differences


def _saved_origin(saved_flags: Flags, saved_job: Flags) -> Flags:
    """Return flags that name the saved job's initial weights, or an empty dict if those are unknown."""
    if saved_job:
        return saved_job['origin']
    # Without a description, args.json shows the initial weights only if that run was not itself resumed.
    if saved_flags.get('finetune'):
        return saved_flags
    return {}


def _flags_to_compare(saved_job: Flags, job: Flags) -> Sequence[str]:
    """Return `_RECIPE_FLAGS`, and every flag that the saved job's command and this job's command set differently.

    The caller then compares the final values in args.json. So any other flag counts as changed only if the
    command has changed it and that has an effect. A value that upstream derives may differ.
    """
    old_command = saved_job.get('flags')
    new_command = job['flags']
    if old_command is None or new_command is None:
        return _RECIPE_FLAGS

    names = set(_RECIPE_FLAGS)
    for name in {*old_command, *new_command}:
        if old_command.get(name) != new_command.get(name):
            names.add(name)
    return sorted(names)


def _comparable(value: object) -> object:
    """Normalise a flag's value, so that two spellings of one path are equal, and an empty list equals None."""
    if isinstance(value, (list, tuple)):
        return [_comparable(item) for item in value] or None
    if isinstance(value, str) and os.path.exists(value):
        return os.path.realpath(value)
    return value
