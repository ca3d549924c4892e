"""Take the `datasets` library's file locks safely on any file system.

A lock is held in two ways. A claim (see `writer.py`) works on every file system, and keeps out other jobs that run
swift-guard. The real lock keeps out all other programs too, and is taken wherever `flock` works.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.cluster.waiting import wait_until
from swift_guard.datasets.writer import CacheWriter
from swift_guard.files import try_lock
from swift_guard.upstream import BaseFileLock

# `datasets` holds FOLDER_builder.lock while it writes to FOLDER.incomplete, which it then renames to FOLDER.
_BUILDER_LOCK_SUFFIX = '_builder.lock'

_ACQUIRE_RETRIES = 10
_ACQUIRE_RETRY_SECONDS = 1


@contextlib.contextmanager
def hold(lock: BaseFileLock, writer: CacheWriter) -> Iterator[None]:
    """Hold `lock`, which lies inside the writer's cache, for the duration of the block."""
    with writer.claim(lock.lock_file), contextlib.ExitStack() as stack:
        if _flock_works(writer):
            _acquire_with_retries(lock)
            stack.callback(lock.release)
        if lock.lock_file.endswith(_BUILDER_LOCK_SUFFIX):
            _prepare_build_folder(lock.lock_file.removesuffix(_BUILDER_LOCK_SUFFIX))
        yield


def _flock_works(writer: CacheWriter) -> bool:
    """Tell whether the cache's file system supports `flock`, by trying it on this writer's journal file."""
    try:
        with writer.path.open('a') as journal:
            return try_lock(journal.fileno()) is not None
    except OSError:
        return False


def _acquire_with_retries(lock: BaseFileLock) -> None:
    """Acquire the `filelock` lock itself, and retry after a `FileExistsError`.

    Some file systems raise that error for the loser when two nodes create the lock file at the same time.
    """
    for _ in range(_ACQUIRE_RETRIES):
        try:
            lock.acquire()
            return
        except FileExistsError:
            time.sleep(_ACQUIRE_RETRY_SECONDS)
    lock.acquire()  # the error of the last attempt reaches the caller


def _prepare_build_folder(folder: str) -> None:
    """Remove an unfinished build of `folder`, and wait until a finished build is visible on this node."""
    # Only the holder of the lock writes to this folder, so anything in it now was left by a killed job.
    shutil.rmtree(f'{folder}.incomplete', ignore_errors=True)

    # Another job may have just built the folder, while this node's file system client still remembers that it was
    # missing. The folder then shows in a listing but does not exist, and `datasets` would build it a second time.
    parent, name = os.path.split(folder)

    def view_is_consistent() -> bool:
        return name not in os.listdir(parent) or os.path.exists(folder)

    wait_until(view_is_consistent, settings.FILE_WAIT.get(), 0.1)
