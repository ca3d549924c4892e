"""Writing a file whole, reading JSON within a limit, and sampling a large file."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from swift_guard.upstream import Json

MAX_JSON_BYTES = 16 << 20


@contextlib.contextmanager
def drafting(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """The draft, if it exists after the block, takes the file's place in one step."""
    draft = draft or path.with_name(f'.{path.name}.{uuid.uuid4().hex}')
    try:
        yield draft
        if os.path.lexists(draft):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Json, *, durable: bool = False) -> None:
    """Whole or not at all, whenever the process dies. If `durable`, whenever the machine does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + '\n', encoding='utf-8')
        if durable:
            flush_to_disk(draft)
    if durable:
        flush_to_disk(path.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)


def try_lock(descriptor: int) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def read_json(path: Path, max_bytes: float = MAX_JSON_BYTES) -> Json | None:
    """None if there is no such file, and empty if it is damaged or too large."""
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= max_bytes else {}
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def sample(path: Path, starts: Iterable[int], size: int = 1 << 16) -> bytes:
    with path.open('rb') as file:
        return b''.join(os.pread(file.fileno(), size, start) for start in starts)
