"""Run the file and network work of measurements in a background thread, so that a training step never waits."""

import queue
import threading
from collections.abc import Callable

from swift_guard.log import warn_once

MAX_WAITING_TASKS = 10_000  # further tasks are dropped, so that a hung disk cannot fill the memory


class Background:
    """A thread that runs tasks in order. The thread is a daemon, so a hung task cannot keep the process alive."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f'swift-guard {name}', daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        """Queue a task, and return at once."""
        if self._tasks.qsize() < MAX_WAITING_TASKS:
            self._tasks.put(task)

    def close(self, seconds: float) -> None:
        """Tell the thread to end after the queued tasks, and wait at most `seconds` for it to end."""
        self._tasks.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while True:
            task = self._tasks.get()
            if task is None:  # `close` was called
                return
            try:
                task()
            except Exception as error:
                warn_once(
                    f"swift-guard's {self._name} may be incomplete, because of an error ({type(error).__name__}). "
                    'Training is not affected.'
                )
