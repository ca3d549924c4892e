"""A process's presence in a cache: its proof of life, its claims, and a journal of where it leaves temporary files.

CACHE/.swift_guard/v1/ holds one file for each writer and one for each claim, all with unique names. So nothing depends
on flock, or on two nodes creating the same file.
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

from swift_guard import settings
from swift_guard.cluster.children import Helper
from swift_guard.cluster.identity import process_space
from swift_guard.log import logger

FOLDER = '.swift_guard/v1'
NOTICE_EVERY_SECONDS = 60

_jitter = random.Random()  # not the global generator, which is the job's
_active: list['Writer'] = []


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _read(path: Path) -> tuple[list[dict], float]:
    # fstat of an open file, as NFS answers a plain stat from its cache.
    with path.open() as file:
        lines = [line for line in file if line.endswith('\n')]
        return [json.loads(line) for line in lines], os.fstat(file.fileno()).st_mtime


class Writer:
    def __init__(self, cache: str) -> None:
        self.cache = cache
        self.token = uuid.uuid4().hex
        self._folder = Path(cache, FOLDER)
        self.path = self._folder / self.token
        self._noted: set[str] = set()
        self._timeout = 2 * settings.HEARTBEAT_TIMEOUT.get()

    def __enter__(self) -> 'Writer':
        self._folder.mkdir(parents=True, exist_ok=True)
        self._append(host=socket.gethostname(), space=process_space(), pid=os.getpid())
        parent = os.getpid()

        def beat() -> None:
            while os.getppid() == parent:
                with contextlib.suppress(OSError):
                    os.utime(self.path)
                time.sleep(min(1, self._timeout / 8))

        self._heartbeat = Helper(beat, 'cache heartbeat')
        self._sweep()
        _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.remove(self)
        self._heartbeat.stop()
        self._sweep()
        self._remove(self.token)

    def temporary_prefix(self, folder: str) -> str:
        """For a temporary file in `folder`, which the next run then removes if this one is killed."""
        if folder not in self._noted:
            self._append(folder=os.path.abspath(folder))
            self._noted.add(folder)
        return f'tmp-{self.token}-'

    @contextlib.contextmanager
    def claim(self, lock_file: str) -> Iterator[None]:
        """Announce yourself, then look for others: of two who overlap, at least one sees the other."""
        subject = hashlib.sha256(os.path.relpath(lock_file, self.cache).encode()).hexdigest()[:32]
        own = self._folder / f'{self.token}.{subject}.{os.getpid()}-{threading.get_ident()}'
        next_notice = time.monotonic() + 2
        try:
            while True:
                own.touch()
                conflicts = [name for name in os.listdir(self._folder) if f'.{subject}.' in name and name != own.name]
                if not conflicts:
                    break
                own.unlink()
                self._sweep()
                if time.monotonic() > next_notice:
                    next_notice = time.monotonic() + NOTICE_EVERY_SECONDS
                    logger.info(f'Waiting for another job that is writing the same data into {self.cache}.')
                time.sleep(_jitter.uniform(0.1, 0.6))
            yield
        finally:
            own.unlink(missing_ok=True)

    def _append(self, **entry: object) -> None:
        with self.path.open('a') as file:
            file.write(json.dumps(entry) + '\n')

    def _sweep(self) -> None:
        """Remove what dead writers left."""
        with contextlib.suppress(OSError):
            for token in os.listdir(self._folder):
                if '.' not in token and token != self.token and self._is_dead(token):
                    self._remove(token)

    def _is_dead(self, token: str) -> bool:
        try:
            entries, last_beat = _read(self._folder / token)
        except (OSError, ValueError):
            return False
        if entries and entries[0]['space'] == process_space() and not _is_running(entries[0]['pid']):
            return True
        # Against our own file, so that both times are from the file server's clock.
        return _read(self.path)[1] - last_beat > self._timeout

    def _remove(self, token: str) -> None:
        with contextlib.suppress(OSError):  # another job may be removing it too
            entries, _ = _read(self._folder / token)
            debris = [path for entry in entries[1:] for path in Path(entry['folder']).glob(f'tmp-{token}-*')]
            for path in (*debris, *self._folder.glob(f'{token}.*'), self._folder / token):
                path.unlink(missing_ok=True)


def responsible_for(path: str) -> Writer | None:
    inside = [writer for writer in _active if os.path.abspath(path).startswith(writer.cache + os.sep)]
    return max(inside, key=lambda writer: len(writer.cache), default=None)


def temporary_prefix(folder: str) -> str:
    writer = responsible_for(folder)
    return writer.temporary_prefix(folder) if writer else 'tmp-'
