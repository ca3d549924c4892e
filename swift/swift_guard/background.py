"""Do an observer's file and network work on a thread of its own, so that a training step never waits for it."""

import queue
import threading
from collections.abc import Callable

from swift_guard.log import warn_once

MAX_WAITING_TASKS = 10_000  # more are dropped, so that a hung disk cannot fill the memory


class Background:
    """Runs tasks in order. Its thread is a daemon, so a hung task does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f'swift-guard {name}', daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        if self._tasks.qsize() < MAX_WAITING_TASKS:
            self._tasks.put(task)

    def close(self, seconds: float) -> None:
        """Wait this long at most for the tasks that are left."""
        self._tasks.put(None)
        self._thread.join(seconds)

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                warn_once(f'The {self._name} may be incomplete: {type(error).__name__}. The job goes on.')
