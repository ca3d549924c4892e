"""Compute the checksums of a checkpoint's weight files, and verify them before a resume.

After a save, background threads on rank 0 read the files and add their checksums to the completion marker, so training
does not wait. Before a resume, all ranks share the work of reading the files again.
"""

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

# Keys in the completion marker.
KEY = 'xxh3_128'  # Each weight file's name -> its checksum.
DAMAGED = 'damaged'  # What an automatic resume has found wrong with the checkpoint.

_READER_THREADS = 4
_BLOCK_BYTES = 8 * 2**20
_CANCEL_WAIT_SECONDS = 1
_POLL_SECONDS = 0.005

_tasks: dict[Path, '_ChecksumTask'] = {}  # By checkpoint folder.
_save_in_progress = threading.Event()


def _checksum(path: Path, cancelled: threading.Event | None = None) -> str:
    """Return a file's checksum. Reading and hashing both release the GIL, so other threads keep running.

    A background task passes `cancelled`, which ends the reading early when it is set. The result is then meaningless.
    """
    import xxhash

    digest = xxhash.xxh3_128()
    block = memoryview(bytearray(min(_BLOCK_BYTES, path.stat().st_size + 1)))
    with path.open('rb', buffering=0) as file:
        while cancelled is None or not cancelled.is_set():
            num_bytes = file.readinto(block)
            if not num_bytes:
                break
            digest.update(block[:num_bytes])

        # A background task reads a file that was just written. Flush it, because the completion marker promises that
        # the file survives a power cut.
        if cancelled is not None:
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
    return digest.hexdigest()


class _ChecksumTask(threading.Thread):
    """A thread that adds the checksums to one checkpoint's completion marker.

    This uses daemon threads and not an executor, whose threads would delay the exit of a job that has failed.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(name='swift-guard checksums', daemon=True)
        self.cancelled = threading.Event()
        self._folder = folder
        self._checksums: dict[str, str] = {}

    def run(self) -> None:
        """Wait until the save has returned, read the weight files in parallel, and record their checksums."""
        wait_until(lambda: not _save_in_progress.is_set() or self.cancelled.is_set(), math.inf)

        marker = completion.marker(self._folder) or {}
        names_and_sizes = list(marker.get('sizes', {}).items())
        readers = []
        for index in range(_READER_THREADS):
            files = names_and_sizes[index::_READER_THREADS]
            reader = threading.Thread(target=self._read_files, args=(files,), daemon=True)
            reader.start()
            readers.append(reader)
        for reader in readers:
            reader.join()

        if not self._checksums or self.cancelled.is_set():
            return
        try:
            completion.amend(self._folder, **{KEY: dict(sorted(self._checksums.items()))})
        except OSError as error:
            logger.warning(
                f'Cannot record the checksums of {self._folder}: {error}. A resume will check only the sizes of its '
                'files.'
            )

    def _read_files(self, names_and_sizes: list[tuple[str, int]]) -> None:
        """Compute the checksums of these files. Skip a file that a callback moves or changes in the meantime."""
        for name, saved_size in names_and_sizes:
            path = self._folder / name
            with contextlib.suppress(OSError):
                modified_at = path.stat().st_mtime_ns
                checksum = _checksum(path, self.cancelled)
                after = path.stat()
                if after.st_mtime_ns == modified_at and after.st_size == saved_size:
                    self._checksums[name] = checksum


def start(folder: Path) -> None:
    """Start computing a complete checkpoint's checksums in the background."""
    for earlier_folder, task in list(_tasks.items()):
        if not task.is_alive():
            del _tasks[earlier_folder]
    _tasks[folder] = _ChecksumTask(folder)
    _tasks[folder].start()


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Delay the background checksum threads that are started inside this block until the block ends."""
    _save_in_progress.set()
    try:
        yield
    finally:
        _save_in_progress.clear()


def cancel(folder: Path) -> None:
    """Stop computing a checkpoint's checksums. Call this before its folder is deleted or written again."""
    task = _tasks.pop(folder, None)
    if task:
        task.cancelled.set()
        task.join(_CANCEL_WAIT_SECONDS)


def wait(seconds: float) -> None:
    """Wait until all checksums are recorded, and warn if the time runs out first."""

    def all_finished() -> bool:
        # If a callback ends the job, this thread already holds the lock that the tasks need. Condition.wait releases
        # the lock for a moment, so that they can finish.
        with completion.amend_lock:
            completion.amend_lock.wait(_POLL_SECONDS)
        return not any(task.is_alive() for task in _tasks.values())

    if not wait_until(all_finished, seconds, _POLL_SECONDS):
        logger.warning(
            'There was no time left to compute the checksums of the last checkpoint. The checkpoint is complete, and '
            'you can resume from it. The resume will check only the sizes of its files.'
        )


def find_damage(folder: Path, weight_format: str) -> str | None:
    """Verify this rank's part of the weight files. Return what is wrong, or None if nothing is.

    A checkpoint without checksums always passes.
    """
    marker = completion.marker(folder) or {}
    saved_checksums = marker.get(KEY) or {}
    names = sorted(name for name in saved_checksums if Path(name).match(weight_format))
    for name in names[identity.rank() :: identity.world_size()]:
        path = folder / name
        if path.is_file() and _checksum(path) != saved_checksums[name]:
            return f'its file {name} has changed since it was saved'
    return None
