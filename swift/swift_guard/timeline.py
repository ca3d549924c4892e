"""A run's timeline: one line for each event, over all its starts. The last rank writes it, beside upstream's log."""

import contextlib
import json
import sys
import time
from pathlib import Path

from swift_guard.cluster import mailbox

FILE_NAME, RANKS_FILE_NAME = 'swift_guard_timeline.jsonl', 'swift_guard_ranks.json'
FORMAT_VERSION = 1

_path: Path | None = None
_last_end = 0.0


def append(path: Path, event: str, **facts: object) -> None:
    """`time` is when the event was over. A full disk must not end the job."""
    line = json.dumps({'format_version': FORMAT_VERSION, 'event': event, 'time': round(time.time(), 4), **facts})
    with contextlib.suppress(OSError), path.open('a', encoding='utf-8') as file:
        file.write(f'\n{line}\n' if event == 'start' else f'{line}\n')  # the start before may have been cut off


def _launched() -> float:
    """When the `megatron` command was given, or else when this process began."""
    import psutil

    process = psutil.Process()
    born = ((mailbox.is_open() and process.parent()) or process).create_time()
    if sys.platform != 'linux':
        return born
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - (born - psutil.boot_time()))  # which is rounded


def begin(output_dir: str, **facts: object) -> None:
    global _path
    _path = Path(output_dir, FILE_NAME)
    with contextlib.suppress(OSError):
        _path.parent.mkdir(parents=True, exist_ok=True)
    mailbox.leave(mailbox.TIMELINE, str(_path.absolute()))
    note('start', launched=round(max(_launched(), _last_end), 4), **facts)


def note(event: str, **facts: object) -> None:
    """Does nothing on the other ranks."""
    if _path:
        append(_path, event, **facts)


def end(outcome: str) -> None:
    global _path, _last_end
    note('end', outcome=outcome)
    _path, _last_end = None, time.time()
