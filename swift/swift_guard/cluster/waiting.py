"""Deadlines that pause while the job is suspended, for example by `scontrol suspend`.

The system's clock keeps running during a suspension, so every ordinary timeout would expire when the job continues.
The clocks here are read frequently instead. A long gap between two readings must be a suspension, and counts only as a
short time.
"""

import time
from collections.abc import Callable

# The most that the gap between two readings can count for.
MAX_GAP_SECONDS = 5.0
# A gap of up to this length always counts in full. No loop that checks a deadline sleeps longer.
USUAL_GAP_SECONDS = 1.0

# Functions that `report_progress` calls. The watchdog adds one.
progress_listeners: list[Callable[[], None]] = []


def report_progress() -> None:
    """Tell the watchdog that this rank does not hang. Call this from the main thread, in a wait that has a limit."""
    for listener in progress_listeners:
        listener()


class Stopwatch:
    """Measures the time during which this process was running. Call `lap` more often than every `max_gap` seconds."""

    def __init__(self, max_gap: float = MAX_GAP_SECONDS) -> None:
        self._max_gap = max_gap
        self._last_reading = time.monotonic()

    def lap(self) -> float:
        """Return the seconds since the previous call, but at most `max_gap`."""
        now = time.monotonic()
        gap = now - self._last_reading
        self._last_reading = now
        return min(gap, self._max_gap)


class Deadline:
    """A time limit that starts now. Call `passed` at least every USUAL_GAP_SECONDS, or the limit expires late."""

    def __init__(self, seconds: float) -> None:
        self._remaining_seconds = seconds
        # A suspension should use up only a quarter of a short deadline.
        max_gap = max(USUAL_GAP_SECONDS, seconds / 4)
        self._stopwatch = Stopwatch(min(MAX_GAP_SECONDS, max_gap))

    def passed(self) -> bool:
        self._remaining_seconds -= self._stopwatch.lap()
        return self._remaining_seconds <= 0


def wait_until(done: Callable[[], object], seconds: float, pause: float = 0.05) -> bool:
    """Call `done` every `pause` seconds until it returns a true value. Return False if `seconds` run out first."""
    deadline = Deadline(seconds)
    while not done():
        if deadline.passed():
            return False
        time.sleep(pause)
    return True
