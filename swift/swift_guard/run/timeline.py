"""A run's timeline: one line for each event, over all its starts. The last rank writes it, beside upstream's log."""

import contextlib
import json
import sys
import time
from functools import partial
from pathlib import Path

from swift_guard.background import Background
from swift_guard.cluster import mailbox

FILE_NAME, RANKS_FILE_NAME = 'swift_guard_timeline.jsonl', 'swift_guard_ranks.json'
FORMAT_VERSION = 1

CLOSE_SECONDS = 10  # how long the end of a job waits for a slow disk

_path: Path | None = None
_writer: Background | None = None
_last_end = 0.0


def append(path: Path, event: str, **facts: object) -> None:
    """Write one event now. Its `time` is when the event was over."""
    _write(path, event, _line(event, facts))


def _line(event: str, facts: dict[str, object]) -> str:
    return json.dumps({'format_version': FORMAT_VERSION, 'event': event, 'time': round(time.time(), 4), **facts})


def _write(path: Path, event: str, line: str) -> None:
    """A full disk must not end the job."""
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
    global _path, _writer
    _path = Path(output_dir, FILE_NAME)
    with contextlib.suppress(OSError):
        _path.parent.mkdir(parents=True, exist_ok=True)
    mailbox.leave(mailbox.TIMELINE, str(_path.absolute()))
    append(_path, 'start', launched=round(max(_launched(), _last_end), 4), **facts)
    _writer = Background('timeline')


def note(event: str, **facts: object) -> None:
    """Write one event in the background. On the ranks that keep no timeline, do nothing."""
    if _path and _writer:
        _writer.submit(partial(_write, _path, event, _line(event, facts)))


def end(outcome: str) -> None:
    global _path, _writer, _last_end
    note('end', outcome=outcome)
    if _writer:
        _writer.close(CLOSE_SECONDS)
    _path = None
    _writer = None
    _last_end = time.time()
