"""Make sure that only one job, the owner, writes into a run's folder.

The owner holds a lock on a file in the folder. The lock ends with the owner's process, so a job that has died does not
block a restart. On some file systems, other machines cannot see a lock. So the owner also writes a heartbeat counter
into the file, which other machines can watch.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
from pathlib import Path
from typing import NamedTuple

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster.identity import process_space
from swift_guard.cluster.waiting import wait_until
from swift_guard.files import read_json, try_lock
from swift_guard.log import logger, printable
from swift_guard.upstream import Json

FILE_NAME = '.swift_guard_owner.json'
FORMAT_VERSION = 1
BEAT_SECONDS = 2.0  # The time between two heartbeats.
SILENT_BEATS = 4  # Another machine watches for this many heartbeats before it doubts that the owner is alive.

# The file is overwritten in place, so that its lock stays valid. Padding makes each write cover the one before.
_FILE_BYTES = 512
_MAX_OWNER_CHARACTERS = 300  # The most that an error message quotes from the file.


class _Claim(NamedTuple):
    """This process's hold on one folder."""

    descriptor: int  # The open, locked owner file.
    released: threading.Event  # Stops the heartbeat thread.


_claims: dict[Path, _Claim] = {}
# By folder, the last heartbeat of an owner that was found to be dead. This saves waiting for the same owner twice.
_dead_owners: dict[Path, Json] = {}


def claim(folder: Path) -> None:
    """Become the folder's owner until `release` is called or this process ends. Raise if another job owns it."""
    require_free(folder)
    try:
        descriptor = os.open(folder / FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        logger.warning(
            f'Cannot create the lock file in {folder}: {error}. A second job in this folder will not be detected, so '
            'make sure that there is none.'
        )
        return
    if try_lock(descriptor) is False:  # None means that the file system has no locks. The heartbeat still works then.
        os.close(descriptor)
        raise _already_owned_error(folder)

    new_claim = _Claim(descriptor, threading.Event())
    _claims[folder] = new_claim
    _write_heartbeat(descriptor, 0)
    threading.Thread(target=_send_heartbeats, args=(new_claim,), name='swift-guard owner', daemon=True).start()


def release(folder: Path) -> None:
    """Give up the folder, if this process owns it."""
    old_claim = _claims.pop(folder, None)
    if old_claim is None:
        return
    with contextlib.suppress(OSError):
        (folder / FILE_NAME).unlink()
    old_claim.released.set()


def is_held(folder: Path) -> bool:
    """Return whether this process has claimed the folder, so that no other job is writing to it."""
    return folder in _claims


def require_free(folder: Path) -> None:
    """Raise if another running job owns the folder."""
    if someone_else_owns(folder):
        raise _already_owned_error(folder)


def someone_else_owns(folder: Path) -> bool:
    """Return whether another running job owns the folder. For an owner on another machine, this has to wait."""
    if folder in _claims:
        return False
    path = folder / FILE_NAME
    heartbeat = _read_heartbeat(path)
    if heartbeat is None or _dead_owners.get(folder) == heartbeat:
        return False

    # For an owner on this machine, the lock alone gives the answer.
    if heartbeat.get('space') == process_space():
        locked = _is_locked(path)
        if locked is not None:
            return locked

    if _owner_is_alive(path, heartbeat):
        return True
    _dead_owners[folder] = heartbeat
    return False


def _owner_is_alive(path: Path, first_heartbeat: Json) -> bool:
    """Return whether the job that wrote this lock file still runs: it sends heartbeats or holds the lock."""

    def has_new_heartbeat() -> bool:
        return _read_heartbeat(path) not in (None, first_heartbeat)

    def has_new_heartbeat_or_no_lock() -> bool:
        return has_new_heartbeat() or not _is_locked(path)

    if wait_until(has_new_heartbeat, SILENT_BEATS * BEAT_SECONDS, 0.2):
        return True
    # The lock of a machine that has lost power lasts until the file server gives it up, so wait for that.
    if not wait_until(has_new_heartbeat_or_no_lock, settings.FILE_WAIT.get(), 0.5):
        return True
    return has_new_heartbeat()


def _is_locked(path: Path) -> bool | None:
    """Return whether a process holds the file's lock, or None if that cannot be found out."""
    try:
        with path.open('r+b') as file:
            acquired = try_lock(file.fileno())
    except OSError:
        return None
    if acquired is None:
        return None
    return not acquired


def _read_heartbeat(path: Path) -> Json | None:
    try:
        return read_json(path)
    except OSError:
        return None


def _write_heartbeat(descriptor: int, beat: int) -> None:
    """Write who the owner is, and the heartbeat's number. A failure to write must not stop the job."""
    heartbeat = {
        'format_version': FORMAT_VERSION,
        'host': socket.gethostname(),
        'pid': os.getpid(),
        'space': process_space(),
        'beat': beat,
    }
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, json.dumps(heartbeat).encode().ljust(_FILE_BYTES), 0)
        os.fsync(descriptor)


def _send_heartbeats(held: _Claim) -> None:
    """Write heartbeats until the folder is released. Then close the file, which ends the lock."""
    for beat in itertools.count(1):
        if held.released.wait(BEAT_SECONDS):
            break
        _write_heartbeat(held.descriptor, beat)
    os.close(held.descriptor)


def _already_owned_error(folder: Path) -> SwiftGuardError:
    """Return the error that refuses this job, and names the process that owns the folder."""
    heartbeat = _read_heartbeat(folder / FILE_NAME) or {}
    pid = heartbeat.get('pid', 'unknown')
    host = heartbeat.get('host', 'another host')
    owner = printable(f'process {pid} on {host}')[:_MAX_OWNER_CHARACTERS]
    return SwiftGuardError(
        f'Another job is running in {folder}: {owner}. Stop that job, or give this job its own --output_dir. '
        f'If you are sure that the other job has ended, delete {FILE_NAME} in that folder.'
    )


def _close_files_in_child() -> None:
    """Close the owner files in a forked child. Otherwise a worker that outlives a killed rank would keep the lock."""
    while _claims:
        _, inherited = _claims.popitem()
        os.close(inherited.descriptor)


os.register_at_fork(after_in_child=_close_files_in_child)
