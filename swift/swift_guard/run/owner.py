"""The one job that writes into a run's folder.

It holds a lock, which ends with its process. Some file systems keep locks to one machine, so it also keeps a count
going, for other machines to watch.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
from pathlib import Path

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.identity import process_space
from swift_guard.cluster.waiting import wait_until
from swift_guard.files import read_json, try_lock
from swift_guard.log import logger, printable
from swift_guard.upstream import Json

FILE_NAME = '.swift_guard_owner.json'
FORMAT_VERSION = 1
BEAT_SECONDS = 2.0
SILENT_BEATS = 4

_held: dict[Path, tuple[int, threading.Event]] = {}
_dead: dict[Path, Json] = {}  # owners that have been waited for


def _is_locked(path: Path) -> bool | None:
    try:
        with path.open('r+b') as file:
            free = try_lock(file.fileno())
    except OSError:
        return None
    return None if free is None else not free


def _read(path: Path) -> Json | None:
    with contextlib.suppress(OSError):
        return read_json(path)
    return None


def someone_else_owns(folder: Path) -> bool:
    path = folder / FILE_NAME
    if folder in _held or (first := _read(path)) is None or _dead.get(folder) == first:
        return False
    if first.get('space') == process_space() and (locked := _is_locked(path)) is not None:
        return locked

    def counts_on() -> bool:
        return _read(path) not in (None, first)

    if wait_until(counts_on, SILENT_BEATS * BEAT_SECONDS, 0.2):
        return True
    # The lock of a machine that has lost power lasts until the file server gives it up.
    if not wait_until(lambda: counts_on() or not _is_locked(path), settings.FILE_WAIT.get(), 0.5) or counts_on():
        return True
    _dead[folder] = first
    return False


def _refusal(folder: Path) -> SwiftGuardError:
    owner = _read(folder / FILE_NAME) or {}
    who = printable(f'process {owner.get("pid", "unknown")} on {owner.get("host", "another host")}')[:300]
    return SwiftGuardError(
        f'Another job is running in {folder}: {who}. Stop it, or give this one its own --output_dir. '
        f'If that job is gone for certain, delete {FILE_NAME} there.'
    )


def require_free(folder: Path) -> None:
    if someone_else_owns(folder):
        raise _refusal(folder)


def claim(folder: Path) -> None:
    require_free(folder)
    try:
        descriptor = os.open(folder / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        return logger.warning(f'A second job in {folder} would not be noticed: {error}.')
    if try_lock(descriptor) is False:
        os.close(descriptor)
        raise _refusal(folder)
    _held[folder] = descriptor, threading.Event()
    _sign(descriptor, 0)
    threading.Thread(target=_keep_counting, args=_held[folder], name='swift-guard owner', daemon=True).start()


def _sign(descriptor: int, beat: int) -> None:
    owner = {'host': socket.gethostname(), 'pid': os.getpid(), 'space': process_space(), 'beat': beat}
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, json.dumps({'format_version': FORMAT_VERSION, **owner}).encode().ljust(512), 0)
        os.fsync(descriptor)


def _keep_counting(descriptor: int, done: threading.Event) -> None:
    for beat in itertools.count(1):
        if done.wait(BEAT_SECONDS):
            return os.close(descriptor)
        _sign(descriptor, beat)


def is_held(folder: Path) -> bool:
    """Whether this process has claimed the folder, so that no other job is writing to it."""
    return folder in _held


def release(folder: Path) -> None:
    if held := _held.pop(folder, None):
        with contextlib.suppress(OSError):
            (folder / FILE_NAME).unlink()
        held[1].set()


def _let_go_in_a_child() -> None:
    """Or a worker that outlives a killed rank would keep the lock."""
    while _held:
        os.close(_held.popitem()[1][0])


os.register_at_fork(after_in_child=_let_go_in_a_child)
