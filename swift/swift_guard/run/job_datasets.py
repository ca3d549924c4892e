"""Find a job's dataset files and their sizes from its flags and its log, without loading a dataset."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from swift_guard.run import launch_log
from swift_guard.upstream import Flags

MAX_FILES = 32  # how many values of one dataset flag are looked at
_MAX_COUNTED_BYTES = 1 << 20  # 1 MiB. The rows of a larger file are not counted

# A value such as `file.jsonl#500` takes that many samples from the file.
_WITH_COUNT = re.compile(r'(?P<path>.+)#(?P<count>\d{1,12})')
# Upstream describes a dataset as "57.1±13.2, min=39.0, max=78.0, size=7".
_SIZE_IN_SUMMARY = re.compile(r'size=(\d{1,12})\b')
_SUMMARY_KEYS = {'dataset': 'train_dataset', 'val_dataset': 'val_dataset'}


class LocalFile(NamedTuple):
    """A dataset file as it is now. A cache with this key is not used after the file has changed."""

    path: Path
    size: int  # in bytes
    modified: float  # in seconds since the epoch
    samples: int | None  # the number after `#` in the flag


def local_files(flags: Flags, flag: str) -> list[LocalFile]:
    """Return the regular files on this machine that a flag such as `dataset` names."""
    found = []
    for value in _values(flags, flag)[:MAX_FILES]:
        samples = None
        match = _WITH_COUNT.fullmatch(value)
        if match and not os.path.exists(value):
            value = match['path']
            samples = int(match['count'])
        if os.path.isfile(value):
            status = os.stat(value)
            found.append(LocalFile(Path(value), status.st_size, status.st_mtime, samples))
    return found


def has_validation(flags: Flags) -> bool:
    """Return whether the job has a validation set, and has not turned evaluation off."""
    if flags.get('eval_iters') == 0:
        return False
    return any(flags.get(flag) for flag in ('val_dataset', 'cached_val_dataset', 'split_dataset_ratio'))


def size(flags: Flags, flag: str, run_folder: Path | None) -> int | None:
    """Return the number of samples or packs in `dataset` or `val_dataset`, or None if it is unknown.

    The log of a launch that has ended states the number. Otherwise the rows of small JSONL files are counted, which
    assumes that no row is dropped.
    """
    logged = _SIZE_IN_SUMMARY.search(str(launch_log.summary(run_folder).get(_SUMMARY_KEYS[flag])))
    if logged:
        return int(logged[1])

    changes_the_size = ('packing', 'streaming', 'split_dataset_ratio', 'interleave_prob', f'cached_{flag}')
    if any(map(flags.get, changes_the_size)) or flags.get('truncation_strategy') == 'split':
        return None
    files = local_files(flags, flag)
    if not files or len(files) != len(_values(flags, flag)):
        return None
    total = 0
    for file in files:
        count = file.samples or _count_rows(file)
        if count is None:
            return None
        total += count
    return total


def _values(flags: Flags, flag: str) -> list[str]:
    values = flags.get(flag) or []
    if isinstance(values, str):
        return [values]
    return values


@lru_cache(maxsize=1024)
def _count_rows(file: LocalFile) -> int | None:
    if file.path.suffix != '.jsonl' or file.size > _MAX_COUNTED_BYTES:
        return None
    try:
        lines = file.path.read_bytes().splitlines()
    except OSError:
        return None
    return sum(1 for line in lines if line.strip())
