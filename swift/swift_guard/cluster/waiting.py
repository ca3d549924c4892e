"""The clock of every deadline. It stands still while the job is suspended, as by `scontrol suspend`."""

import time
from collections.abc import Callable

MAX_GAP_SECONDS = 5.0
USUAL_GAP_SECONDS = 1.0  # no loop that watches a deadline sleeps longer


class Stopwatch:
    """Read it often: a long gap between two readings is taken for a suspension, and counts as `max_gap` only."""

    def __init__(self, max_gap: float = MAX_GAP_SECONDS) -> None:
        self._max_gap, self._read_at = max_gap, time.monotonic()

    def lap(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        return min(self._read_at - before, self._max_gap)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._left, self._watch = seconds, Stopwatch(min(MAX_GAP_SECONDS, max(USUAL_GAP_SECONDS, seconds / 4)))

    def passed(self) -> bool:
        self._left -= self._watch.lap()
        return self._left <= 0


def wait_until(done: Callable[[], object], seconds: float, pause: float = 0.05) -> bool:
    """False if the time ran out."""
    deadline = Deadline(seconds)
    while not done():
        if deadline.passed():
            return False
        time.sleep(pause)
    return True
