"""Record the checksums of a checkpoint's weight files, and verify them before a resume.

Most checksums are taken while the files are written (checksums_as_written.py). Once a checkpoint is complete, a
background thread on rank 0 flushes its files, has the remaining files read (checksum_sharing.py), and adds all
checksums to the completion marker. Before a resume, all ranks share the work of reading the files again.

The work never piles up: the thread handles one checkpoint at a time, the newest first, and at most MAX_WAITING others
wait for it. When one more arrives, the oldest waiting checkpoint gets no checksums.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from swift_guard.checkpoints import checksum_reading, checksums_as_written
from swift_guard.checkpoints.checksum_reading import Checksum, Version, version_of
from swift_guard.checkpoints.checksum_sharing import Requester
from swift_guard.cluster import identity, waiting
from swift_guard.files import flush_to_disk
from swift_guard.log import duration, logger
from swift_guard.run import completion

# Keys in the completion marker.
KEY = 'xxh3_128'  # Each weight file's name -> its checksum.
DAMAGED = 'damaged'  # What an automatic resume has found wrong with the checkpoint.

MAX_WAITING = 2  # checkpoints. More than one, because several async saves can complete at the same moment.
FINAL_WAIT_SECONDS = 1800  # Enough for one node to read 1 TB at 600 MB/s.

_FIRST_MESSAGE_SECONDS = 1
_MESSAGE_EVERY_SECONDS = 30
_CANCEL_WAIT_SECONDS = 1
_POLL_SECONDS = 0.005
_TASK_POLL_SECONDS = 0.2

requester: Requester | None = None  # Set on rank 0 while a job with several nodes trains.

_lock = threading.Lock()  # Protects the next two variables.
_running: '_Task | None' = None
_waiting: list['_Task'] = []  # The oldest comes first.
_may_begin = threading.Event()
_may_begin.set()


class _Task:
    """The work of adding the checksums to one checkpoint's completion marker."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cancelled = threading.Event()
        self.ended = threading.Event()
        self._sizes: dict[str, int] = (completion.marker(folder) or {}).get('sizes', {})
        self._as_written = checksums_as_written.take(folder, self._sizes)
        self._checksums: dict[str, Checksum] = {}  # These files are also flushed.

    def sizes_left(self) -> list[int]:
        """Return the size of each file that is still to be read or flushed."""
        return [size for name, size in self._sizes.items() if name not in self._checksums]

    def run(self) -> None:
        """Wait until the save and its callbacks are over, collect the checksums, and record them."""
        while not _may_begin.wait(_TASK_POLL_SECONDS):
            if self.cancelled.is_set():
                return

        unchanged = []
        to_read = {}
        for name in self._sizes:
            version = version_of(self.folder / name)
            if name in self._as_written and self._as_written[name].version == version:
                unchanged.append(name)
            elif version:
                to_read[name] = version
        self._collect(unchanged, to_read)
        if not self.cancelled.is_set():
            self._record()

    def _collect(self, unchanged: list[str], to_read: dict[str, Version]) -> None:
        """Flush the files whose checksums are known, and read the others together with the other nodes."""
        other_nodes = requester
        order = list(to_read)
        if other_nodes:
            order = other_nodes.ask(self.folder, to_read)

        def handle(name: str) -> None:
            def needless() -> bool:
                return self.cancelled.is_set() or name in self._checksums

            if self.cancelled.is_set():
                return
            path = self.folder / name
            with contextlib.suppress(OSError):
                # The completion marker promises that the file survives a power cut. Any node may have read the file.
                flush_to_disk(path)
            if name not in to_read:
                self._checksums[name] = self._as_written[name]
                return
            checksum = checksum_reading.read_unless_changing(path, needless)
            if checksum:
                self._checksums[name] = checksum

        for thread in checksum_reading.in_threads(handle, unchanged + order):
            while thread.is_alive():
                thread.join(_TASK_POLL_SECONDS)
                if other_nodes:
                    self._checksums.update(other_nodes.new_answers())
        if other_nodes:
            other_nodes.withdraw()

    def _record(self) -> None:
        """Add the checksums to the marker, except those of files that a callback has moved or changed since."""
        with completion.amend_lock:
            pass  # A callback that is running now holds this lock. Look at the files only after it has ended.
        values = {}
        for name, checksum in sorted(self._checksums.items()):
            if version_of(self.folder / name) == checksum.version:
                values[name] = checksum.value
        if values and not self.cancelled.is_set():
            completion.amend(self.folder, **{KEY: values})


def _run_tasks() -> None:
    """Run the current task, and then the waiting tasks from the newest to the oldest."""
    global _running
    task = _running
    while task:
        try:
            task.run()
        except Exception as error:  # The waiting tasks must still run.
            logger.warning(
                f'Cannot record the checksums of {task.folder}: {error}. A resume will check only the sizes of its '
                'files.'
            )
        task.ended.set()
        with _lock:
            task = _waiting.pop() if _waiting else None
            _running = task


def start(folder: Path) -> None:
    """Have a complete checkpoint's checksums recorded in the background. Any thread may call this."""
    global _running
    task = _Task(folder)
    with _lock:
        if _running is None:
            _running = task
            threading.Thread(target=_run_tasks, name='swift-guard checksums', daemon=True).start()
            return
        _waiting.append(task)
        if len(_waiting) <= MAX_WAITING:
            return
        skipped = _waiting.pop(0)
    logger.warning(
        f'{skipped.folder} gets no checksums, because the disk has not caught up after {MAX_WAITING} more saves. The '
        'checkpoint is complete, and a resume will check only the sizes of its files. To get checksums for every '
        'checkpoint, raise --save_steps or use a faster disk.'
    )


def postpone() -> None:
    """Let no task begin until `proceed` is called."""
    _may_begin.clear()


def proceed() -> None:
    _may_begin.set()


def cancel(folder: Path) -> None:
    """Stop working on a checkpoint's checksums. Call this before its folder is deleted or written again."""
    checksums_as_written.take(folder)
    with _lock:
        _waiting[:] = [task for task in _waiting if task.folder != folder]
        task = _running
    if task and task.folder == folder:
        task.cancelled.set()
        task.ended.wait(_CANCEL_WAIT_SECONDS)


def _unfinished_tasks() -> list[_Task]:
    with _lock:
        tasks = [_running, *_waiting]
    return [task for task in tasks if task and not task.cancelled.is_set()]


def _describe(tasks: list[_Task]) -> str:
    """Return a text such as `checkpoint-5 (left to read or flush: 1,200.0 MB in 3 files)`."""
    sizes = [size for task in tasks for size in task.sizes_left()]
    names = ', '.join(task.folder.name for task in tasks)
    files = 'file' if len(sizes) == 1 else 'files'
    return f'{names} (left to read or flush: {sum(sizes) / 1e6:,.1f} MB in {len(sizes)} {files})'


def wait(seconds: float, interrupted: Callable[[], bool] = lambda: False) -> None:
    """Wait until all checksums are recorded, or until `interrupted` returns true.

    Log what is left from time to time, and warn if the time runs out.
    """
    proceed()
    next_message_at = time.monotonic() + _FIRST_MESSAGE_SECONDS

    def all_finished() -> bool:
        nonlocal next_message_at
        # If a callback ends the job, this thread already holds the lock that the tasks need. Condition.wait releases
        # the lock for a moment, so that they can finish.
        with completion.amend_lock:
            completion.amend_lock.wait(_POLL_SECONDS)
        tasks = _unfinished_tasks()
        if not tasks or interrupted():
            return True
        # This wait has its own limit. The watchdog cannot see a flush, and must not fail a job that has finished.
        waiting.report_progress()
        if time.monotonic() >= next_message_at:
            next_message_at = time.monotonic() + _MESSAGE_EVERY_SECONDS
            logger.info(f'Waiting for the checksums of {_describe(tasks)}. The limit is {duration(seconds)} in total.')
        return False

    waiting.wait_until(all_finished, seconds, _POLL_SECONDS)
    unfinished = _unfinished_tasks()
    if unfinished and not interrupted():
        logger.warning(
            f'Stopped waiting for the checksums of {_describe(unfinished)} after {duration(seconds)}. You can still '
            'resume from such a checkpoint. The resume will check only the sizes of its files.'
        )


def find_damage(folder: Path, weight_format: str) -> str | None:
    """Verify this rank's part of the weight files. Return what is wrong, or None if nothing is.

    A checkpoint without checksums always passes.
    """
    marker = completion.marker(folder) or {}
    saved_checksums = marker.get(KEY) or {}
    names = sorted(name for name in saved_checksums if Path(name).match(weight_format))
    for name in names[identity.rank() :: identity.world_size()]:
        path = folder / name
        if path.is_file() and checksum_reading.read(path) != saved_checksums[name]:
            return f'its file {name} has changed since it was saved'
    return None
