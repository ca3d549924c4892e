"""Take the `datasets` library's locks safely on any file system."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator

from swift_guard import settings
from swift_guard.cluster.waiting import wait_until
from swift_guard.datasets.writer import Writer
from swift_guard.files import try_lock
from swift_guard.upstream import BaseFileLock

_BUILDER_LOCK = '_builder.lock'


def _flock_works(writer: Writer) -> bool:
    with contextlib.suppress(OSError), writer.path.open('a') as file:
        return try_lock(file.fileno()) is not None
    return False


def _acquire(lock: BaseFileLock) -> None:
    for retries_left in range(10, -1, -1):
        try:
            lock.acquire()
            return
        except FileExistsError:  # some file systems tell the loser of a race to create the lock file so
            if not retries_left:
                raise
            time.sleep(1)


def _ready_builder_folder(folder: str) -> None:
    # Only the holder of this lock writes here, so whatever is here now was left by a killed run.
    shutil.rmtree(f'{folder}.incomplete', ignore_errors=True)
    # Another job may have just built it while this node still remembers that it was missing.
    parent, name = os.path.split(folder)
    wait_until(lambda: name not in os.listdir(parent) or os.path.exists(folder), settings.FILE_WAIT.get(), 0.1)


@contextlib.contextmanager
def holding(lock: BaseFileLock, writer: Writer) -> Iterator[None]:
    """Our claim keeps out other swift-guard jobs. The lock itself, where it works, keeps out everyone else."""
    with writer.claim(lock.lock_file), contextlib.ExitStack() as held:
        if _flock_works(writer):
            _acquire(lock)
            held.callback(lock.release)
        if lock.lock_file.endswith(_BUILDER_LOCK):
            _ready_builder_folder(lock.lock_file.removesuffix(_BUILDER_LOCK))
        yield
