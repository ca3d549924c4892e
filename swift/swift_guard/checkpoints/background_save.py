"""Write one checkpoint's safetensors in a thread on rank 0, and complete the checkpoint when they are on the disk.

The training thread queues tasks, and the save's thread runs them in order. That thread sees only host tensors, and
starts no collective. It completes the checkpoint by itself, and so even while the training thread is blocked.
"""

import contextlib
import errno
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from swift_guard.cluster.waiting import wait_until
from swift_guard.log import duration, logger
from swift_guard.upstream import Tensor

LONG_WAIT_SECONDS = 5  # A longer wait gets a message and a progress bar.
_POLL_SECONDS = 0.005
_BAR_SECONDS = 0.5
_BLOCK_BYTES = 512  # The unit of `st_blocks`.
# With these errors, a file system says that it has no fsync. Any other error means that data was lost.
_NO_FSYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EROFS)


class BackgroundSave:
    """The part of one save that runs while training goes on.

    Each counter is written by only one of the two threads, so no lock is needed.
    """

    def __init__(self, folder: Path, cap_bytes: int, when_over: Callable[[], None]) -> None:
        """Start the thread. It calls `when_over` when the save is complete, has failed or was abandoned."""
        self.folder = folder
        self.failure: str | None = None  # A message for the user.
        self._cap_bytes = cap_bytes
        self._when_over = when_over
        self._began_at = time.monotonic()
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

        # Written by the training thread.
        self._folders = [folder]  # The checkpoint, and its merged copy if it has one.
        self._queued_tasks = 0
        self._queued_bytes = 0
        self._has_last_task = False
        self._is_abandoned = False
        self._explained_waits: set[str] = set()
        # Written by the save's thread.
        self._finished_tasks = 0
        self._written_bytes = 0
        self._flushed_bytes = 0
        self._progressed_at = self._began_at

        # As a daemon, a thread that is stuck in a write cannot keep a failed job alive.
        self._thread = threading.Thread(target=self._work, name='swift-guard save', daemon=True)
        self._thread.start()

    # In the training thread.

    def add_tensor(self, saver: Any, name: str, tensor: Tensor, take_snapshot: Callable[[Tensor], Tensor]) -> None:
        """Queue a snapshot of the tensor for upstream's saver. First wait until the cap leaves room for it."""

        def has_room() -> bool:
            held_bytes = self._queued_bytes - self._written_bytes
            # The saver writes a shard only when it gets the next tensor, so an idle thread will free no memory.
            return held_bytes + tensor.nbytes <= self._cap_bytes or self._is_idle()

        self._wait_until(
            has_room,
            f'The save may hold {self._cap_bytes / 2**30:.1f} GiB of host memory, and the weights need more. If the '
            'node has enough memory, raise SWIFT_GUARD_SAVE_MEMORY.',
        )
        self._queued_bytes += tensor.nbytes
        self._queue(partial(self._call_saver, saver, 'add_tensor', name, take_snapshot(tensor)))

    def finalize(self, saver: Any) -> None:
        """Queue the last shard of upstream's saver, together with its index."""
        folder = Path(saver.save_dir)
        if folder not in self._folders:
            self._folders.append(folder)
        self._queue(partial(self._call_saver, saver, 'finalize'))

    def complete(self, mark_as_complete: Callable[[], object], rotate: Callable[[], object]) -> None:
        """Queue the last tasks. Call this when all files but the queued ones have been written."""
        self._queue(self._flush)
        self._queue(mark_as_complete)
        self._queue(self._log_completion)
        self._queue(rotate)
        self._close()

    def abandon(self) -> None:
        """Drop the queued tasks, unless the checkpoint is already on its way to being complete."""
        if not self._has_last_task:
            self._is_abandoned = True
            self._close()

    def wait(self, reason: str) -> None:
        """Wait until no task is left. `reason` is a sentence, which is logged if the wait is long."""
        self._wait_until(self._is_idle, reason)

    def seconds_without_progress(self) -> float:
        """Return for how long the thread has worked on one shard or file, or 0 if it has nothing to do."""
        if self._is_idle():
            return 0
        return time.monotonic() - self._progressed_at

    def _is_idle(self) -> bool:
        if self._has_last_task:
            return not self._thread.is_alive()
        return self._finished_tasks == self._queued_tasks

    def _queue(self, task: Callable[[], object]) -> None:
        self._queued_tasks += 1
        self._tasks.put(task)

    def _close(self) -> None:
        self._has_last_task = True
        self._tasks.put(None)

    def _wait_until(self, is_done: Callable[[], bool], reason: str) -> None:
        """Wait without a limit. In a long wait, show a progress bar, which the watchdog counts only while it moves."""
        from tqdm import tqdm

        if wait_until(is_done, LONG_WAIT_SECONDS, _POLL_SECONDS):
            return
        if reason not in self._explained_waits:
            self._explained_waits.add(reason)
            logger.info(f'Waiting until {self.folder} is written to the disk. {reason}')
        with tqdm(desc=f'Writing and flushing {self.folder.name}', unit='B', unit_scale=True, leave=False) as bar:
            while not wait_until(is_done, _BAR_SECONDS, _POLL_SECONDS):
                bar.update(self._allocated_bytes() + self._flushed_bytes - bar.n)

    def _allocated_bytes(self) -> int:
        """Return the space that the safetensors take so far. Their size is no guide, because it may be set at once."""
        total = 0
        for folder in (self.folder, Path(f'{self.folder}-merged')):
            for path in folder.glob('*'):
                with contextlib.suppress(OSError):  # The saver renames its files.
                    status = path.stat()
                    total += status.st_blocks * _BLOCK_BYTES or status.st_size
        return total

    # In the save's thread.

    def _work(self) -> None:
        """Run the tasks in order. After a failure, only drop them, which frees their memory."""
        for task in iter(self._tasks.get, None):
            self._progressed_at = time.monotonic()
            if not self.failure and not self._is_abandoned:
                self._run(task)
            del task  # Do not hold a tensor while the queue is empty.
            self._finished_tasks += 1
        self._when_over()

    def _run(self, task: Callable[[], object]) -> None:
        try:
            task()
        except BaseException as error:  # A panic in the safetensors library is no Exception.
            self.failure = (
                f'The background save of {self.folder} has failed with {type(error).__name__}: {error}. Earlier '
                'checkpoints are intact. Check the disk of --output_dir, and then resume the job.'
            )
            # Log it now too, because the job may be killed before its next step.
            logger.error(self.failure)

    def _call_saver(self, saver: Any, method: str, *arguments: object) -> None:
        written_before = saver.total_size
        getattr(saver, method)(*arguments)
        self._written_bytes += saver.total_size - written_before

    def _flush(self) -> None:
        """Wait until every file of the checkpoint is on the disk. A network file system may report errors only now."""
        for folder in self._folders:
            for path in _files_and_folders(folder):
                self._flushed_bytes += _flush_or_raise(path)
                self._progressed_at = time.monotonic()

    def _log_completion(self) -> None:
        logger.info(f'{self.folder} is complete, {duration(time.monotonic() - self._began_at)} after its save began.')


def _files_and_folders(folder: Path) -> Iterator[Path]:
    """Yield everything in the folder, and then the folder itself, which stores the names of its files."""
    for path in sorted(folder.rglob('*')):
        if path.is_file() or path.is_dir():
            yield path
    yield folder


def _flush_or_raise(path: Path) -> int:
    """Wait until a file or a folder is on the disk, and return its size."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_FSYNC:
            raise
        return 0
    finally:
        os.close(descriptor)
    return size
