"""Decide whether a checkpoint is complete.

swift-guard writes a completion marker before and after each save. A checkpoint without a marker, such as one from
unpatched ms-swift, is judged by its files.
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
DAMAGED_MARKER = f'its completion marker {FILE_NAME} is damaged'
TRACKER = 'latest_checkpointed_iteration.txt'
# The two forms in which upstream saves weights, by the files that hold them.
MCORE, SAFETENSORS = 'iter_*/*', '*.safetensors'

left_alone = threading.Condition()  # while its lock is held, no other thread amends a checkpoint


def folder_of(output_dir: str | Path, step: int) -> Path:
    """Return the folder in which upstream saves the checkpoint of this step."""
    return Path(output_dir, f'checkpoint-{step}')


def step_of(folder: Path) -> int | None:
    numbered = re.fullmatch(r'checkpoint-(\d+)', folder.name)
    return int(numbered[1]) if numbered else None


def with_checksum(content: Json) -> Json:
    """Return the marker's content with a checksum of that content."""
    facts = {key: value for key, value in content.items() if key != OWN_CHECKSUM}
    as_read_back = json.loads(json.dumps(facts))
    text = json.dumps(as_read_back, sort_keys=True)
    return {**facts, OWN_CHECKSUM: f'{zlib.crc32(text.encode()):08x}'}


def begin(folder: Path) -> None:
    write_json(folder / FILE_NAME, with_checksum({'format_version': FORMAT_VERSION, 'complete': False}))


def finish(folder: Path, **facts: object) -> None:
    files = (path for form in (MCORE, SAFETENSORS) for path in sorted(folder.glob(form)) if path.is_file())
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
    mark = {'format_version': FORMAT_VERSION, 'complete': True, 'sizes': sizes, **facts}
    write_json(folder / FILE_NAME, with_checksum(mark), durable=True)


def amend(folder: Path, **facts: object) -> None:
    """No draft appears in the checkpoint, which a callback may be copying, and a deleted one stays deleted."""
    if not (saved := marker(folder)) or not saved.get('complete'):
        return
    draft = folder.with_name(f'.{folder.name}.{FILE_NAME}')
    try:
        write_json(draft, with_checksum({**saved, **facts}), durable=True)
        with left_alone:
            if marker(folder) == saved:
                # Upstream's rotation deletes the folder that was modified first, so the folder keeps its time.
                before = folder.stat()
                draft.replace(folder / FILE_NAME)
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    finally:
        draft.unlink(missing_ok=True)


def is_debris(folder: Path) -> bool:
    """A save of ours that has not finished."""
    return (marker(folder) or {}).get('complete') is False


def _is_intact(content: Json) -> bool:
    """Check a marker against its checksum or, if it has none, against the keys that earlier releases wrote."""
    if OWN_CHECKSUM in content:
        return content[OWN_CHECKSUM] == with_checksum(content)[OWN_CHECKSUM]
    for key, value in content.items():
        if not isinstance(value, _KEYS_WITHOUT_CHECKSUM.get(key, ())):
            return False
    if content.get('best', {}).keys() not in (set(), {'step', 'metric'}):
        return False
    sizes = content.get('sizes', {}).values()
    return 'complete' in content and all(isinstance(size, int) for size in sizes)


def _is_newer(content: Json) -> bool:
    """Tell a marker in a later format from one of today's whose version number has a flipped bit."""
    version = content.get('format_version')
    if not isinstance(version, int) or version <= FORMAT_VERSION:
        return False
    differs_in_one_bit = (version ^ FORMAT_VERSION).bit_count() == 1
    return not (differs_in_one_bit and _is_intact({**content, 'format_version': FORMAT_VERSION}))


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


def has_mcore_weights(folder: Path) -> bool:
    return any(folder.glob('iter_*/.metadata')) or any(folder.glob('iter_*/metadata.json'))


def flaw(folder: Path, form: str) -> str | None:
    """Why the weights in this form must not be loaded. Users may delete the other form, and edit the config."""
    if folder.name.endswith('-merged'):  # written before its adapter's checkpoint is complete
        adapter = marker(folder.with_name(folder.name.removesuffix('-merged')))
        return 'its save did not finish' if adapter and not adapter.get('complete') else None
    ours = marker(folder)
    if ours == {}:
        return DAMAGED_MARKER
    if ours is not None and not ours.get('complete'):
        return 'its save did not finish'
    for name, size in (ours or {}).get('sizes', {}).items():
        if Path(name).match(form) and (not (folder / name).is_file() or (folder / name).stat().st_size < size):
            return f'its file {name} is missing or cut short'
    if form == MCORE and not ((folder / TRACKER).is_file() and has_mcore_weights(folder)):
        return 'it holds no finished Megatron weights that this node can see'
    configured = (folder / 'config.json').is_file() or (folder / 'adapter_config.json').is_file()
    if form == SAFETENSORS and (folder / TRACKER).is_file() and not configured:
        return 'it holds no finished safetensors'
    return None


def saved_form(folder: Path) -> str:
    """The form to resume from."""
    flags = read_json(folder / 'args.json') or {}
    return SAFETENSORS if flags.get('save_safetensors') and flags.get('no_save_optim') else MCORE


def flaw_as_a_whole(folder: Path) -> str | None:
    """For a checkpoint in its run's folder."""
    if found := flaw(folder, saved_form(folder)):
        return found
    if not read_json(folder / 'args.json') or not (folder / TRACKER).is_file():
        return 'its save did not finish'
    link = folder.with_name('last-checkpoint')
    if marker(folder) is None and link.is_symlink():  # stock's only record of completion
        linked, step = step_of(Path(os.readlink(link))), step_of(folder)
        if linked is not None and step is not None and step > linked:
            return 'its save did not finish'
    return None
