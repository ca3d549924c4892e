"""Decide whether a checkpoint is complete.

swift-guard writes a completion marker into each checkpoint's folder. `begin` writes it with `complete: false` before
the save, and `finish` replaces it with `complete: true` and the sizes of the weight files after the save. A checkpoint
without a marker, such as one from unpatched ms-swift, is judged by its files.
"""

import json
import os
import re
import threading
import zlib
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.files import read_json, write_json
from swift_guard.upstream import Json

FOLDER_PREFIX = 'checkpoint-'  # Upstream names a checkpoint's folder with this prefix and the step.
TRACKER = 'latest_checkpointed_iteration.txt'  # Upstream's file that holds the step of a checkpoint.

# The two formats in which upstream saves weights. Each value is the glob pattern of that format's files.
MCORE = 'iter_*/*'
SAFETENSORS = '*.safetensors'

FILE_NAME = 'swift_guard_checkpoint.json'
FORMAT_VERSION = 1
# The key under which a marker holds the checksum of its other keys. Later formats must keep it.
OWN_CHECKSUM = 'marker_crc32'
# Earlier releases wrote no such checksum. Their markers have only these keys, with values of these types.
_KEYS_WITHOUT_CHECKSUM: dict[str, type | tuple[type, ...]] = {
    'format_version': int,
    'complete': bool,
    'sizes': dict,
    'best': dict,
    'job': (dict, type(None)),
    'skipped_steps': list,
    'xxh3_128': dict,
    'damaged': str,
}

# Reasons why a checkpoint cannot be loaded. Like all such reasons, they follow "Cannot load CHECKPOINT: ".
DAMAGED_MARKER = f'its completion marker {FILE_NAME} is damaged'
_UNFINISHED = 'its save did not finish'

# While a thread holds this lock, no other thread changes a marker through `amend`.
amend_lock = threading.Condition()


def folder_of(output_dir: str | Path, step: int) -> Path:
    """Return the folder in which upstream saves the checkpoint of this step."""
    return Path(output_dir, f'{FOLDER_PREFIX}{step}')


def step_of(folder: Path) -> int | None:
    """Return the step in the name of a checkpoint's folder, or None if the folder has another kind of name."""
    match = re.fullmatch(rf'{FOLDER_PREFIX}(\d+)', folder.name)
    if match is None:
        return None
    return int(match[1])


# Writing a marker


def with_checksum(content: Json) -> Json:
    """Return the marker's content with a checksum of that content."""
    fields = {key: value for key, value in content.items() if key != OWN_CHECKSUM}
    # JSON turns keys into strings, which changes their order. So hash the content as a reader will see it.
    as_read_back = json.loads(json.dumps(fields))
    text = json.dumps(as_read_back, sort_keys=True)
    return {**fields, OWN_CHECKSUM: f'{zlib.crc32(text.encode()):08x}'}


def begin(folder: Path) -> None:
    """Mark a checkpoint as unfinished. Call this before anything else is written to its folder."""
    write_json(folder / FILE_NAME, with_checksum({'format_version': FORMAT_VERSION, 'complete': False}))


def finish(folder: Path, **fields: object) -> None:
    """Mark a checkpoint as complete, and record the sizes of its weight files together with `fields`."""
    sizes = {}
    for weight_format in (MCORE, SAFETENSORS):
        for path in sorted(folder.glob(weight_format)):
            if path.is_file():
                sizes[str(path.relative_to(folder))] = path.stat().st_size
    content = {'format_version': FORMAT_VERSION, 'complete': True, 'sizes': sizes, **fields}
    write_json(folder / FILE_NAME, with_checksum(content), durable=True)


def amend(folder: Path, **fields: object) -> None:
    """Add fields to the marker of a complete checkpoint. Do nothing if the checkpoint is deleted or saved again."""
    saved = marker(folder)
    if not saved or not saved.get('complete'):
        return

    # The temporary file lies beside the checkpoint and not in it, because a callback may be copying that folder.
    temporary = folder.with_name(f'.{folder.name}.{FILE_NAME}')
    try:
        write_json(temporary, with_checksum({**saved, **fields}), durable=True)
        with amend_lock:
            if marker(folder) == saved:
                # Upstream's rotation deletes the folder that was modified first, so the folder keeps its time.
                before = folder.stat()
                temporary.replace(folder / FILE_NAME)
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    finally:
        temporary.unlink(missing_ok=True)


# Reading a marker


def marker(folder: Path) -> Json | None:
    """Return the checkpoint's completion marker: None if it has none, and an empty dict if the marker is damaged."""
    content = read_json(folder / FILE_NAME)
    if not content:
        return content
    if _is_newer(content):
        raise SwiftGuardError(
            f'{folder} was saved by a newer swift-guard: its completion marker has format '
            f'{content["format_version"]}, and this release reads format {FORMAT_VERSION}. Upgrade swift-guard.'
        )
    if content.get('format_version') != FORMAT_VERSION or not _is_intact(content):
        return {}
    return content


def _is_intact(content: Json) -> bool:
    """Check a marker against its checksum or, if it has none, against the keys that earlier releases wrote."""
    if OWN_CHECKSUM in content:
        return content[OWN_CHECKSUM] == with_checksum(content)[OWN_CHECKSUM]

    for key, value in content.items():
        if key not in _KEYS_WITHOUT_CHECKSUM or not isinstance(value, _KEYS_WITHOUT_CHECKSUM[key]):
            return False
    best = content.get('best')
    if best and best.keys() != {'step', 'metric'}:
        return False
    sizes = content.get('sizes', {}).values()
    return 'complete' in content and all(isinstance(size, int) for size in sizes)


def _is_newer(content: Json) -> bool:
    """Return whether a marker is in a later format, and not in this format with a flipped bit in its version."""
    version = content.get('format_version')
    if not isinstance(version, int) or version <= FORMAT_VERSION:
        return False
    differs_in_one_bit = (version ^ FORMAT_VERSION).bit_count() == 1
    has_flipped_bit = differs_in_one_bit and _is_intact({**content, 'format_version': FORMAT_VERSION})
    return not has_flipped_bit


# Judging a checkpoint


def is_unfinished(folder: Path) -> bool:
    """Return whether an intact marker says that the save began, and has not finished."""
    content = marker(folder) or {}
    return content.get('complete') is False


def format_to_resume_from(folder: Path) -> str:
    """Return the weight format from which to resume this checkpoint: MCORE or SAFETENSORS.

    With --save_safetensors true and --no_save_optim true, upstream saves no mcore weights.
    """
    flags = read_json(folder / 'args.json') or {}
    if flags.get('save_safetensors') and flags.get('no_save_optim'):
        return SAFETENSORS
    return MCORE


def why_not_loadable(folder: Path, weight_format: str) -> str | None:
    """Return why the weights in this format must not be loaded, or None if they may be.

    Only the files of that format are checked, because users may delete the other format and edit the config.
    """
    if folder.name.endswith('-merged'):
        # A merged copy has no marker. It is written before its adapter's checkpoint is marked as complete.
        adapter_marker = marker(folder.with_name(folder.name.removesuffix('-merged')))
        if adapter_marker and not adapter_marker.get('complete'):
            return _UNFINISHED
        return None

    content = marker(folder)
    if content is not None:
        problem = _problem_shown_by_marker(folder, content, weight_format)
        if problem:
            return problem
    return _problem_shown_by_files(folder, weight_format)


def _problem_shown_by_marker(folder: Path, content: Json, weight_format: str) -> str | None:
    """Return a reason if the marker is damaged or unfinished, or lists a file that is now missing or shorter."""
    if content == {}:
        return DAMAGED_MARKER
    if not content.get('complete'):
        return _UNFINISHED
    for name, saved_size in content.get('sizes', {}).items():
        if not Path(name).match(weight_format):
            continue
        path = folder / name
        if not path.is_file() or path.stat().st_size < saved_size:
            return f'its file {name} is missing or truncated'
    return None


def _problem_shown_by_files(folder: Path, weight_format: str) -> str | None:
    """Return a reason if a file is missing that upstream writes after the weights in this format."""
    has_tracker = (folder / TRACKER).is_file()
    if weight_format == MCORE and not (has_tracker and _has_mcore_metadata(folder)):
        return 'it holds no complete Megatron weights that this node can see'

    # A folder without a tracker file is an ordinary model and not a training checkpoint, so it is not judged.
    has_config = (folder / 'config.json').is_file() or (folder / 'adapter_config.json').is_file()
    if weight_format == SAFETENSORS and has_tracker and not has_config:
        return 'it holds no complete safetensors'
    return None


def _has_mcore_metadata(folder: Path) -> bool:
    return any(folder.glob('iter_*/.metadata')) or any(folder.glob('iter_*/metadata.json'))


def why_not_resumable(folder: Path) -> str | None:
    """Return why a job cannot resume from this checkpoint, or None if it can.

    The checkpoint must still be in its run's folder, next to upstream's `last-checkpoint` link.
    """
    problem = why_not_loadable(folder, format_to_resume_from(folder))
    if problem:
        return problem
    if not read_json(folder / 'args.json') or not (folder / TRACKER).is_file():
        return _UNFINISHED

    # Unpatched ms-swift moves this link after each save, and has no other record that a save has finished.
    link = folder.with_name('last-checkpoint')
    if marker(folder) is None and link.is_symlink():
        last_finished_step = step_of(Path(os.readlink(link)))
        step = step_of(folder)
        if last_finished_step is not None and step is not None and step > last_finished_step:
            return _UNFINISHED
    return None
