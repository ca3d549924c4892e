"""Whether a rank is moving, and for how long the job has not been."""

import contextlib
import math
import os
import time

import psutil

from swift_guard import settings
from swift_guard.cluster.waiting import Stopwatch
from swift_guard.run.phases import STEADY
from swift_guard.supervision.shared_state import SharedState

MOVING_BYTES_A_SECOND = 100_000  # more than logs and heartbeats
COMPILING_CORES = 0.1  # a compiler that only waits for its lock uses less
STALL_FACTOR = 10
MIN_STALL_SECONDS = 60
MIN_STALL_SECONDS_IF_UNSTEADY = 600
HCCL_TIMEOUT = 1836  # the default of HCCL_EXEC_TIMEOUT


def hang_timeout(device: str) -> float:
    """On an NPU the default is below HCCL's own limit, so that every rank can still be asked what it is doing."""
    timeout = settings.HANG_TIMEOUT.get()
    if device != 'npu' or settings.HANG_TIMEOUT.is_set():
        return timeout
    try:
        hccl = float(os.environ.get('HCCL_EXEC_TIMEOUT') or HCCL_TIMEOUT)
    except ValueError:  # which HCCL will report
        return timeout
    return min(timeout, round(0.95 * hccl)) if 0 < hccl < math.inf else timeout


class Activity:
    """Busy is not moving: a rank that waits in NCCL spins at full speed."""

    def __init__(self, pid: int, shared: SharedState, interval: float) -> None:
        self._process, self._shared, self._interval = psutil.Process(pid), shared, interval
        self._beats, self._sampled_at = 0, time.monotonic()
        self._sample: tuple[int, int, float] | None = None

    def moved(self) -> bool:
        if self._shared.blind:
            return True
        now = time.monotonic()
        if self._beats != (beats := self._shared.beats):
            self._beats, self._sample, self._sampled_at = beats, None, now
            return True
        elapsed, steady = now - self._sampled_at, self._shared.read('phase') in STEADY
        if elapsed < self._interval or (steady and not self._shared.compiling):
            return False
        before, self._sample, self._sampled_at = self._sample, self._measure(), now
        if before is None:
            return False
        transferred, grown, computed = (new - old for new, old in zip(self._sample, before, strict=True))
        compiled = self._shared.compiling and computed > COMPILING_CORES * elapsed
        return compiled or max(transferred, grown) > MOVING_BYTES_A_SECOND * elapsed

    def _measure(self) -> tuple[int, int, float]:
        """Bytes read and written, resident bytes and CPU seconds, of the rank and its children."""
        transferred, resident, seconds, family = 0, 0, 0.0, []
        with contextlib.suppress(psutil.Error):
            family = [self._process, *self._process.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no I/O counters
                if process.pid != os.getpid():
                    resident += process.memory_info().rss
                    seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    transferred += counters.read_chars + counters.write_chars + counters.read_bytes
        return transferred, resident, seconds


class StallClock:
    def __init__(self, timeout: float) -> None:
        self.seconds = 0.0
        self._timeout = timeout or float('inf')
        self._longest: dict[str, float] = {}
        self._phase, self._watch = '', Stopwatch()

    def tick(self, phase: str, moved: bool) -> None:
        self.seconds += self._watch.lap()
        if moved:
            self._longest[self._phase] = max(self.seconds, self._longest.get(self._phase, 0))
            self.seconds, self._phase = 0.0, phase

    @property
    def unusual(self) -> bool:
        usual = self._longest.get(self._phase, 0)
        floor = MIN_STALL_SECONDS if usual and self._phase in STEADY else MIN_STALL_SECONDS_IF_UNSTEADY
        return self.seconds > min(max(floor, STALL_FACTOR * usual), self._timeout / 2)

    @property
    def expired(self) -> bool:
        return self.seconds > self._timeout
