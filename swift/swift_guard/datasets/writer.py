"""Register the processes that write to a dataset cache, so that jobs can take turns and clean up after each other.

Each writer has a random token, and creates these files:

    CACHE/.swift_guard/v1/TOKEN                    Its journal. The modification time is its heartbeat.
    CACHE/.swift_guard/v1/TOKEN.LOCK.PID-THREAD    A claim on one lock. LOCK is a digest of the lock's path.
    CACHE/.../tmp-TOKEN-*                          Its temporary files.

A journal has one JSON object per line. The first line identifies the process, and each further line names a folder that
may hold its temporary files. When a writer dies, the next writer reads the journal and deletes all three kinds of file.

Every name contains the token, so two nodes never create the same file. Nothing here needs `flock` or exclusive file
creation, which are the operations that network file systems get wrong.
"""

import contextlib
import hashlib
import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swift_guard import settings
from swift_guard.cluster.children import Helper
from swift_guard.cluster.identity import process_space
from swift_guard.log import logger
from swift_guard.upstream import Json

FOLDER = '.swift_guard/v1'  # inside the cache

# When a job that waits for another job's claim says so in the log.
FIRST_NOTICE_SECONDS = 2
NOTICE_EVERY_SECONDS = 60

# Two writers that claim a lock at the same time both withdraw. A random pause in this range lets one of them go first.
_MIN_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 0.6
_backoff_random = random.Random()  # drawing from the global generator would change the job's random numbers

_active_writers: list['CacheWriter'] = []  # in this process


class CacheWriter:
    """A context manager that registers this process as a writer of one cache."""

    def __init__(self, cache: str) -> None:
        self.cache = cache
        self.token = uuid.uuid4().hex
        self._folder = Path(cache, FOLDER)
        self.path = self._folder / self.token  # the journal
        self._journalled_folders: set[str] = set()
        self._dead_after_seconds = 2 * settings.HEARTBEAT_TIMEOUT.get()

    def __enter__(self) -> 'CacheWriter':
        self._folder.mkdir(parents=True, exist_ok=True)
        self._append_to_journal(host=socket.gethostname(), space=process_space(), pid=os.getpid())
        self._heartbeat = self._start_heartbeat()
        self._clean_up_dead_writers()
        _active_writers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active_writers.remove(self)
        self._heartbeat.stop()
        self._clean_up_dead_writers()
        self._remove_files_of(self.token)

    def temporary_prefix(self, folder: str) -> str:
        """Return the prefix for a temporary file in `folder`. If this job is killed, the next one deletes the file."""
        if folder not in self._journalled_folders:
            self._append_to_journal(folder=os.path.abspath(folder))
            self._journalled_folders.add(folder)
        return f'tmp-{self.token}-'

    @contextlib.contextmanager
    def claim(self, lock_file: str) -> Iterator[None]:
        """Wait until no other writer claims `lock_file`, and hold the claim for the duration of the block.

        A writer first creates its claim file, and then lists the folder. So if two writers overlap, at least one of
        them sees the other's file. A writer that sees another claim withdraws its own, and tries again later.
        """
        # The path is relative, because two jobs may have mounted the same cache at different paths.
        relative_path = os.path.relpath(lock_file, self.cache)
        lock_id = hashlib.sha256(relative_path.encode()).hexdigest()[:32]
        claim_file = self._folder / f'{self.token}.{lock_id}.{os.getpid()}-{threading.get_ident()}'

        next_notice = time.monotonic() + FIRST_NOTICE_SECONDS
        try:
            while not self._try_to_claim(claim_file, lock_id):
                self._clean_up_dead_writers()  # the other claim may belong to a dead writer
                if time.monotonic() > next_notice:
                    next_notice = time.monotonic() + NOTICE_EVERY_SECONDS
                    logger.info(f'Waiting for another job that is writing the same data into {self.cache}.')
                time.sleep(_backoff_random.uniform(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS))
            yield
        finally:
            claim_file.unlink(missing_ok=True)

    def _try_to_claim(self, claim_file: Path, lock_id: str) -> bool:
        """Create the claim file, and return True if it is the only claim on this lock. Otherwise remove it again."""
        claim_file.touch()
        for name in os.listdir(self._folder):
            if f'.{lock_id}.' in name and name != claim_file.name:
                claim_file.unlink()
                return False
        return True

    def _append_to_journal(self, **entry: object) -> None:
        with self.path.open('a') as journal:
            journal.write(json.dumps(entry) + '\n')

    def _start_heartbeat(self) -> Helper:
        """Start a process that touches the journal for as long as this process lives.

        A thread would not do, because it stops running whenever a parser holds the GIL.
        """
        writer_pid = os.getpid()
        interval_seconds = min(1, self._dead_after_seconds / 8)

        def touch_journal() -> None:
            while os.getppid() == writer_pid:
                with contextlib.suppress(OSError):
                    os.utime(self.path)
                time.sleep(interval_seconds)

        return Helper(touch_journal, 'cache heartbeat')

    def _clean_up_dead_writers(self) -> None:
        """Delete the files of every dead writer of this cache. A failure to do so is harmless, and is ignored."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                is_journal = '.' not in name  # a journal's name is its writer's token
                if is_journal and name != self.token and self._is_dead(name):
                    self._remove_files_of(name)

    def _is_dead(self, token: str) -> bool:
        """Tell whether the writer with this token has exited, or has sent no heartbeat for too long."""
        try:
            journal = _read_journal(self._folder / token)
        except (OSError, ValueError):
            return False

        # If the writer ran on this host and in this container, its process id gives the answer at once.
        if journal.entries:
            process = journal.entries[0]
            if process['space'] == process_space() and not _is_running(process['pid']):
                return True

        # Take the current time from our own heartbeat, so that both times come from the file server's clock.
        now = _read_journal(self.path).last_heartbeat
        return now - journal.last_heartbeat > self._dead_after_seconds

    def _remove_files_of(self, token: str) -> None:
        """Delete the temporary files, the claims and the journal of the writer with this token."""
        journal_path = self._folder / token
        with contextlib.suppress(OSError):  # another job may be deleting them too
            paths: list[Path] = []
            for entry in _read_journal(journal_path).entries[1:]:
                paths += Path(entry['folder']).glob(f'tmp-{token}-*')
            paths += self._folder.glob(f'{token}.*')
            paths.append(journal_path)  # last, so that the next job can finish an interrupted cleanup
            for path in paths:
                path.unlink(missing_ok=True)


def writer_for(path: str) -> CacheWriter | None:
    """Return this process's writer of the cache that contains `path`, or None. Of nested caches, the inner one wins."""
    writers = [writer for writer in _active_writers if os.path.abspath(path).startswith(writer.cache + os.sep)]
    return max(writers, key=lambda writer: len(writer.cache), default=None)


def temporary_prefix(folder: str) -> str:
    """Return the prefix for a temporary file in `folder`, whether or not the folder has a registered writer."""
    writer = writer_for(folder)
    if writer is None:
        return 'tmp-'
    return writer.temporary_prefix(folder)


class _Journal(NamedTuple):
    entries: list[Json]
    last_heartbeat: float  # seconds since the epoch, by the file server's clock


def _read_journal(path: Path) -> _Journal:
    """Read a writer's journal, leaving out a last line that is still being written."""
    with path.open() as file:
        entries = [json.loads(line) for line in file if line.endswith('\n')]
        # Use `fstat` on the open file, because an NFS client may answer a plain `stat` from its cache.
        return _Journal(entries, os.fstat(file.fileno()).st_mtime)


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
