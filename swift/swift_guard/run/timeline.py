"""Write a run's timeline: one JSON line per event, over all launches of the run.

The last rank writes the file, because that rank also writes upstream's logging.jsonl. `swift-guard report` reads both.
"""

import contextlib
import json
import os
import sys
import threading
import time
from functools import cache, partial
from pathlib import Path

from swift_guard.background import Background
from swift_guard.cluster import mailbox

FILE_NAME = 'swift_guard_timeline.jsonl'
RANKS_FILE_NAME = 'swift_guard_ranks.json'  # each rank's mean step times, which the slow-ranks patch writes
FORMAT_VERSION = 1

CLOSE_SECONDS = 10  # how long the end of a job waits for a slow disk
FORK_WAIT_SECONDS = 0.5  # how long a fork waits for a write that is under way

# These two are set between `begin` and `end`, and only on the last rank.
_path: Path | None = None
_writer: Background | None = None
# When this process last finished a timeline. A program may train several times in one process.
_last_end = 0.0
# Held while the file is open, and during a fork.
_file_lock = threading.RLock()


def append(path: Path, event: str, **facts: object) -> None:
    """Write one event now. The event's `time` is the moment at which it was over."""
    _write(path, event, _format_line(event, facts))


def _format_line(event: str, facts: dict[str, object]) -> str:
    return json.dumps({'format_version': FORMAT_VERSION, 'event': event, 'time': round(time.time(), 4), **facts})


def _write(path: Path, event: str, line: str) -> None:
    """Append a line to the file. Errors are ignored, because a full disk must not end the job."""
    if event == 'start':
        line = f'\n{line}'  # the previous launch may have been killed in the middle of a line
    with _file_lock, contextlib.suppress(OSError), path.open('a', encoding='utf-8') as file:
        file.write(f'{line}\n')


@cache
def _keep_the_file_from_forks() -> None:
    """Make each fork wait until the file is closed. Otherwise a data loader's worker could keep it open for good."""

    def wait_for_the_writer() -> None:
        _file_lock.acquire(timeout=FORK_WAIT_SECONDS)

    def release() -> None:
        with contextlib.suppress(RuntimeError):  # the wait has timed out, so this thread does not hold the lock
            _file_lock.release()

    def replace_lock() -> None:
        global _file_lock
        _file_lock = threading.RLock()  # the writer's thread may hold the old lock, and does not exist in the child

    os.register_at_fork(before=wait_for_the_writer, after_in_parent=release, after_in_child=replace_lock)


def _launch_time() -> float:
    """Return when the `megatron` command was given or, without that launcher, when this process started."""
    import psutil

    process = psutil.Process()
    if mailbox.is_open():  # only the ranks of our launcher have a mailbox
        process = process.parent() or process
    created = process.create_time()
    if sys.platform != 'linux':
        return created

    # On Linux, psutil adds the boot time, which is rounded to a second. The age of the process is exact.
    now = time.time()
    seconds_since_boot = time.clock_gettime(time.CLOCK_BOOTTIME)
    age = seconds_since_boot - (created - psutil.boot_time())
    return now - age


def begin(output_dir: str, **facts: object) -> None:
    """Write the `start` event of this launch, and start the thread that writes the later events."""
    global _path, _writer
    _path = Path(output_dir, FILE_NAME)
    with contextlib.suppress(OSError):
        _path.parent.mkdir(parents=True, exist_ok=True)
    # The launcher appends the `exit` event, so it needs the path.
    mailbox.leave(mailbox.TIMELINE, str(_path.absolute()))
    launched = max(_launch_time(), _last_end)
    append(_path, 'start', launched=round(launched, 4), **facts)
    _keep_the_file_from_forks()
    _writer = Background('timeline')


def note(event: str, **facts: object) -> None:
    """Write one event in the background. On the ranks that keep no timeline, do nothing."""
    if _path and _writer:
        _writer.submit(partial(_write, _path, event, _format_line(event, facts)))


def end(outcome: str) -> None:
    """Write the `end` event, and wait for the events that are still queued."""
    global _path, _writer, _last_end
    note('end', outcome=outcome)
    if _writer:
        _writer.close(CLOSE_SECONDS)
    _path = None
    _writer = None
    _last_end = time.time()
