"""Compute the checksums of files by reading them, and tell whether a file has changed since."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

_THREADS = 4
_BLOCK_BYTES = 8 * 2**20


class Version(NamedTuple):
    """What changes when a file is rewritten or replaced, but not when it is renamed."""

    size: int
    modified_ns: int
    inode: int


class Checksum(NamedTuple):
    """A file's checksum, and the version of the file to which it belongs."""

    value: str
    version: Version


def version_of(path: Path) -> Version | None:
    """Return a file's current version, or None if the file is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Version(status.st_size, status.st_mtime_ns, status.st_ino)


def read(path: Path, give_up: Callable[[], bool] = lambda: False) -> str | None:
    """Return a file's checksum, or None once `give_up` returns true. Reading and hashing both release the GIL."""
    import xxhash

    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(min(_BLOCK_BYTES, path.stat().st_size + 1)))
    with path.open('rb', buffering=0) as file:
        while not give_up():
            num_bytes = file.readinto(block)
            if not num_bytes:
                return digest.hexdigest()
            digest.update(block[:num_bytes])
    return None


def read_unless_changing(path: Path, give_up: Callable[[], bool]) -> Checksum | None:
    """Like `read`, but also return None if the file cannot be read, or if a callback changes it in the meantime."""
    version = version_of(path)
    try:
        value = read(path, give_up)
    except OSError:
        return None
    if version is None or value is None or version_of(path) != version:
        return None
    return Checksum(value, version)


def in_threads(function: Callable[[str], None], names: Iterable[str]) -> list[threading.Thread]:
    """Start a few threads that call `function` once for each name, in order, and return the threads.

    These are daemon threads and not an executor, whose threads would delay the exit of a job that has failed.
    """
    left: queue.SimpleQueue[str] = queue.SimpleQueue()
    for name in names:
        left.put(name)

    def work() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                function(left.get_nowait())

    threads = []
    for _ in range(min(_THREADS, left.qsize())):
        thread = threading.Thread(target=work, name='swift-guard checksum reader', daemon=True)
        thread.start()
        threads.append(thread)
    return threads
