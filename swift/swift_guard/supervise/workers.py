"""Slurm signals every process of a job, and a rank cannot finish its step once its data-loading workers have died."""

import os
import signal
import threading
from collections.abc import Callable


class IgnoreOutsideSigterm:
    """A DataLoader's `worker_init_fn`. The rank itself can still end its workers."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then, self._rank = then, os.getpid()

    def __call__(self, worker: int) -> None:
        if hasattr(signal, 'sigwaitinfo'):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=self._exit_when_told, daemon=True).start()
        if self._then:
            self._then(worker)

    def _exit_when_told(self) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != self._rank:
            pass
        os._exit(0)
