"""A folder through which a node's ranks and their launcher leave each other notes.

A note is a symbolic link, as that needs no room on a full disk.
"""

import contextlib
import os
import sys
from pathlib import Path

from swift_guard.files import drafting

# Every process of the job inherits it, which is also how they are found afterwards.
VARIABLE = '_SWIFT_GUARD_LAUNCH'
EXIT_CODE = 'exit-code'
STOPPED = 'stopped'
LAUNCHER_KILLED = 'launcher-killed'
LAUNCHER_SIGNAL = 'launcher-signal'  # the name of a signal that the launcher got, and passes on to its ranks
STORE_FILE_LIMIT = 'store-file-limit'
OUTPUT_DIR, TIMELINE, VERDICT = 'output-dir', 'timeline', 'verdict'
MAX_BYTES = 4000 if sys.platform == 'linux' else 1000  # of a link


def is_open() -> bool:
    return VARIABLE in os.environ


def leave(note: str, text: str = '') -> bool:
    """False if there is no launcher of ours to read it."""
    with contextlib.suppress(KeyError, OSError):
        with drafting(Path(os.environ[VARIABLE], note)) as draft:
            draft.symlink_to(os.fsdecode(f'={text}'.encode(errors='backslashreplace')[:MAX_BYTES]))
        return True
    return False


def read(note: str) -> str | None:
    with contextlib.suppress(KeyError, OSError):
        return os.readlink(Path(os.environ[VARIABLE], note))[1:]
    return None


def discard(note: str) -> None:
    Path(os.environ[VARIABLE], note).unlink(missing_ok=True)
