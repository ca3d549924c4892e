"""Write files atomically, read JSON within a size limit, lock files, and sample large ones."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from swift_guard.upstream import Json

MAX_JSON_BYTES = 16 << 20  # 16 MiB


@contextlib.contextmanager
def drafting(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` atomically after the block.

    If the block raises or writes nothing, `path` is left as it was.
    """
    draft = draft or path.with_name(f'.{path.name}.{uuid.uuid4().hex}')
    try:
        yield draft
        if os.path.lexists(draft):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Json, *, durable: bool = False) -> None:
    """Write a JSON file atomically, so that a killed process leaves the old file or the new one.

    With `durable`, the old or the new file also stays intact if the machine loses power.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + '\n', encoding='utf-8')
        if durable:
            flush_to_disk(draft)
    if durable:
        flush_to_disk(path.parent)  # the rename is stored in the folder


def flush_to_disk(path: Path) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some file systems do not support fsync
        os.fsync(descriptor)
    os.close(descriptor)


def try_lock(descriptor: int) -> bool | None:
    """Try to lock a file. Return False if another process holds it, and None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def read_json(path: Path, max_bytes: float = MAX_JSON_BYTES) -> Json | None:
    """Read a JSON object. Return None if there is no such file, and `{}` if the file is damaged or too large."""
    if not path.is_file():
        return None
    if path.stat().st_size > max_bytes:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    if not isinstance(content, dict):
        return {}
    return content


def sample(path: Path, starts: Iterable[int], size: int = 1 << 16) -> bytes:
    """Read up to `size` bytes at each of these offsets. That is enough to fingerprint a file without reading it all."""
    with path.open('rb') as file:
        return b''.join(os.pread(file.fileno(), size, start) for start in starts)
