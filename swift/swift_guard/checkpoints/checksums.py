"""Checksums of a checkpoint's weight files: computed beside the training, and checked by all ranks before a resume."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from swift_guard.cluster import identity
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import logger
from swift_guard.run import completion

KEY, DAMAGED = 'xxh3_128', 'damaged'
READERS = 4
_BLOCK_BYTES = 8 << 20

_tasks: dict[Path, '_Task'] = {}
_saving = threading.Event()


def _checksum(path: Path, cancelled: threading.Event | None = None) -> str:
    """Reading and hashing both release the GIL."""
    import xxhash

    digest, block = xxhash.xxh3_128(), memoryview(bytearray(min(_BLOCK_BYTES, path.stat().st_size + 1)))
    with path.open('rb', buffering=0) as file:
        while not (cancelled and cancelled.is_set()) and (count := file.readinto(block)):
            digest.update(block[:count])
        if cancelled:  # it was just written, and the mark promises that it outlasts a power cut
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
    return digest.hexdigest()


class _Task(threading.Thread):
    """Daemon threads, unlike an executor's, do not hold up the exit of a job that has failed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(name='swift-guard checksums', daemon=True)
        self._folder, self.cancelled = folder, threading.Event()
        self._sums: dict[str, str] = {}

    def run(self) -> None:
        wait_until(lambda: not _saving.is_set() or self.cancelled.is_set(), math.inf)
        sizes = list((completion.marker(self._folder) or {}).get('sizes', {}).items())
        readers = [threading.Thread(target=self._read, args=(sizes[i::READERS],), daemon=True) for i in range(READERS)]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        try:
            if self._sums and not self.cancelled.is_set():
                completion.amend(self._folder, **{KEY: dict(sorted(self._sums.items()))})
        except OSError as error:
            logger.warning(f'{self._folder} gets no checksums: {error}.')

    def _read(self, sizes: list[tuple[str, int]]) -> None:
        for name, size in sizes:
            with contextlib.suppress(OSError):  # a callback may move or change it
                path = self._folder / name
                written, checksum = path.stat().st_mtime_ns, _checksum(path, self.cancelled)
                if (path.stat().st_mtime_ns, path.stat().st_size) == (written, size):
                    self._sums[name] = checksum


def start(folder: Path) -> None:
    for done in [each for each, task in _tasks.items() if not task.is_alive()]:
        del _tasks[done]
    _tasks[folder] = _Task(folder)
    _tasks[folder].start()


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """What is started in the block begins after it."""
    _saving.set()
    try:
        yield
    finally:
        _saving.clear()


def cancel(folder: Path) -> None:
    """Before the folder is deleted or written again."""
    if task := _tasks.pop(folder, None):
        task.cancelled.set()
        task.join(1)


def wait(seconds: float) -> None:
    def finished() -> bool:
        # A callback that ends the job holds the lock that the tasks need. Waiting on it lends it to them.
        with completion.left_alone:
            completion.left_alone.wait(0.005)
        return not any(task.is_alive() for task in _tasks.values())

    if not wait_until(finished, seconds, 0.005):
        logger.warning('There was no time left for the checksums of the last checkpoint. It is whole without them.')


def damage(folder: Path, form: str) -> str | None:
    """In this rank's share of the files. A checkpoint without checksums has none that can be known."""
    sums = (completion.marker(folder) or {}).get(KEY) or {}
    names = sorted(name for name in sums if Path(name).match(form))
    for name in names[identity.rank() :: identity.world_size()]:
        if (folder / name).is_file() and _checksum(folder / name) != sums[name]:
            return f'its file {name} has changed since it was saved'
    return None
