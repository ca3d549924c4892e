"""Decide whether a rank is making progress, and measure for how long the job has made none."""

import contextlib
import math
import os
import time
from typing import NamedTuple

import psutil

from swift_guard import settings
from swift_guard.cluster.waiting import Stopwatch
from swift_guard.run.phases import STEADY
from swift_guard.supervision.shared_state import SharedState

# I/O or memory growth above this rate counts as progress. Logs and heartbeats stay below it.
PROGRESS_BYTES_PER_SECOND = 100_000
# A compiler that uses more CPU cores than this is working. A compiler that only waits for its lock uses less.
COMPILING_CPU_CORES = 0.1

# A pause counts as a stall when it is this many times longer than the longest earlier pause in the same phase.
STALL_FACTOR = 10
# A shorter pause counts only if it exceeds half of the hang timeout. The first limit is for training and evaluation,
# once their usual pause is known.
MIN_STALL_SECONDS = 60
MIN_STALL_SECONDS_ELSEWHERE = 600

HCCL_DEFAULT_TIMEOUT_SECONDS = 1836  # the default of HCCL_EXEC_TIMEOUT
_FRACTION_OF_HCCL_TIMEOUT = 0.95


def hang_timeout(device: str) -> float:
    """Return the seconds without progress after which the job is ended, or 0 for no limit.

    On an NPU, the default is just below HCCL's own timeout. The ranks are then still alive when they are asked what
    they are doing.
    """
    timeout = settings.HANG_TIMEOUT.get()
    if device != 'npu' or settings.HANG_TIMEOUT.is_set():
        return timeout
    try:
        hccl_timeout = float(os.environ.get('HCCL_EXEC_TIMEOUT') or HCCL_DEFAULT_TIMEOUT_SECONDS)
    except ValueError:  # HCCL will report the invalid value
        return timeout
    if 0 < hccl_timeout < math.inf:
        return min(timeout, round(_FRACTION_OF_HCCL_TIMEOUT * hccl_timeout))
    return timeout


class _ResourceUsage(NamedTuple):
    """Totals over a rank and its child processes."""

    io_bytes: int
    resident_bytes: int
    cpu_seconds: float


class Activity:
    """Tells, from outside a rank, whether the rank is making progress.

    A busy CPU alone is not progress, because a rank that waits in NCCL spins at full speed.
    """

    def __init__(self, pid: int, shared: SharedState, sample_interval: float) -> None:
        self._process = psutil.Process(pid)
        self._shared = shared
        self._sample_interval = sample_interval
        self._last_progress_count = 0
        self._last_sample_time = time.monotonic()
        self._last_usage: _ResourceUsage | None = None

    def made_progress(self) -> bool:
        """Return whether the rank has made progress since the previous call."""
        if self._shared.progress_unknown:
            return True

        now = time.monotonic()
        progress_count = self._shared.progress_count
        if progress_count != self._last_progress_count:
            self._last_progress_count = progress_count
            self._last_usage = None
            self._last_sample_time = now
            return True

        # The rank has reported nothing. It may still be loading, saving or compiling, which its resource usage shows.
        elapsed_seconds = now - self._last_sample_time
        reports_every_micro_batch = self._shared.read('phase') in STEADY
        if elapsed_seconds < self._sample_interval:
            return False
        if reports_every_micro_batch and not self._shared.compiling:
            return False

        previous_usage = self._last_usage
        self._last_usage = self._measure_usage()
        self._last_sample_time = now
        if previous_usage is None:
            return False
        return self._shows_work(previous_usage, self._last_usage, elapsed_seconds)

    def _shows_work(self, before: _ResourceUsage, after: _ResourceUsage, seconds: float) -> bool:
        """Return whether the change in resource usage over these seconds counts as progress."""
        cpu_seconds = after.cpu_seconds - before.cpu_seconds
        if self._shared.compiling and cpu_seconds > COMPILING_CPU_CORES * seconds:
            return True
        io_bytes = after.io_bytes - before.io_bytes
        memory_growth = after.resident_bytes - before.resident_bytes
        return max(io_bytes, memory_growth) > PROGRESS_BYTES_PER_SECOND * seconds

    def _measure_usage(self) -> _ResourceUsage:
        """Sum the resource usage of the rank and of all its descendants except this watchdog."""
        processes = []
        with contextlib.suppress(psutil.Error):
            processes = [self._process, *self._process.children(recursive=True)]

        io_bytes = 0
        resident_bytes = 0
        cpu_seconds = 0.0
        for process in processes:
            if process.pid == os.getpid():
                continue
            # The I/O counters come last, because reading them raises AttributeError on macOS.
            with contextlib.suppress(psutil.Error, AttributeError):
                resident_bytes += process.memory_info().rss
                times = process.cpu_times()
                cpu_seconds += times.user + times.system + times.children_user + times.children_system
                counters = process.io_counters()
                io_bytes += counters.read_chars + counters.write_chars + counters.read_bytes
        return _ResourceUsage(io_bytes, resident_bytes, cpu_seconds)


class StallClock:
    """Counts the `seconds` since the last progress, and learns how long the pauses in each phase usually are.

    A stall is an unusually long pause, and gets a warning. A hang is a pause longer than `timeout`, and ends the job.
    A timeout of 0 means no limit.
    """

    def __init__(self, timeout: float) -> None:
        self.seconds = 0.0
        self._timeout = timeout or math.inf
        self._longest_pause_by_phase: dict[str, float] = {}
        self._phase = ''  # the phase in which the current pause began
        self._stopwatch = Stopwatch()

    def tick(self, phase: str, made_progress: bool) -> None:
        """Add the time since the previous call to `seconds`, or reset `seconds` to 0 if there was progress."""
        self.seconds += self._stopwatch.lap()
        if not made_progress:
            return
        longest_pause = self._longest_pause_by_phase.get(self._phase, 0)
        self._longest_pause_by_phase[self._phase] = max(self.seconds, longest_pause)
        self.seconds = 0.0
        self._phase = phase

    @property
    def is_stalled(self) -> bool:
        """Whether the time without progress is long enough for a warning."""
        longest_pause = self._longest_pause_by_phase.get(self._phase, 0)
        min_seconds = MIN_STALL_SECONDS_ELSEWHERE
        if longest_pause and self._phase in STEADY:
            min_seconds = MIN_STALL_SECONDS
        threshold = max(min_seconds, STALL_FACTOR * longest_pause)
        # The warning always comes before the job is ended: after half of the timeout at the latest.
        return self.seconds > min(threshold, self._timeout / 2)

    @property
    def is_hung(self) -> bool:
        return self.seconds > self._timeout
