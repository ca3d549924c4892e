"""A temporary folder in which a node's ranks, their watchdogs and their launcher leave notes for each other.

The launcher creates the folder. A job that was started with plain torchrun has no mailbox, and then no note is stored.

A note is a symbolic link whose target is the note's text. Unlike a file, a link can be created on a full disk.
"""

import os
import sys
from pathlib import Path

from swift_guard.files import drafting

# The environment variable that holds the folder's path. Every process of the job inherits it, so the launcher also
# uses it to find the processes that the job has left running.
VARIABLE = '_SWIFT_GUARD_LAUNCH'

# Notes from the ranks and their watchdogs.
EXIT_CODE = 'exit-code'  # the exit code for the job, according to the diagnosis
DIAGNOSIS = 'verdict'  # the message that the launcher prints last
STOPPED = 'stopped'  # no text: the ranks have stopped because of SIGTERM
OUTPUT_DIR = 'output-dir'  # the run's folder
TIMELINE = 'timeline'  # the path of the timeline file

# Notes from the launcher and its clean-up process.
LAUNCHER_KILLED = 'launcher-killed'  # no text: the launcher has died, and the ranks are being killed for that reason
LAUNCHER_SIGNAL = 'launcher-signal'  # the name of a signal that the launcher received and passes on to its ranks
STORE_FILE_LIMIT = 'store-file-limit'  # the open-file limit of node 0's launcher

# A link's target is limited to PATH_MAX, which is 4,096 bytes on Linux and 1,024 on macOS.
MAX_NOTE_BYTES = 4000 if sys.platform == 'linux' else 1000
# A link's target cannot be empty, but a note's text can.
_TEXT_PREFIX = '='


def is_open() -> bool:
    """Return whether this process runs under swift-guard's launcher."""
    return VARIABLE in os.environ


def _path_of(note: str) -> Path:
    """Return the note's path. Raise KeyError if there is no mailbox."""
    return Path(os.environ[VARIABLE], note)


def leave(note: str, text: str = '') -> bool:
    """Write or replace a note atomically. Return False if there is no mailbox, or if the write fails."""
    target = f'{_TEXT_PREFIX}{text}'.encode(errors='backslashreplace')[:MAX_NOTE_BYTES]
    try:
        with drafting(_path_of(note)) as draft:
            draft.symlink_to(os.fsdecode(target))
    except (KeyError, OSError):
        return False
    return True


def read(note: str) -> str | None:
    """Return the note's text, or None if there is no such note."""
    try:
        target = os.readlink(_path_of(note))
    except (KeyError, OSError):
        return None
    return target[len(_TEXT_PREFIX) :]


def discard(note: str) -> None:
    """Delete the note if it exists. The mailbox must be open."""
    _path_of(note).unlink(missing_ok=True)
