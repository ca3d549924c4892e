"""Make the ranks wait for rank 0's background save, and stop the job if that save has failed.

All ranks reach a save and the end of training together, so a broadcast tells them the outcome there. A rank can leave
training with an exception at any time, so it then asks the rendezvous store. An ordinary step uses neither.
"""

import contextlib
import itertools
import math
import os
from functools import partial
from pathlib import Path

from swift_guard import settings
from swift_guard.checkpoints import save_memory
from swift_guard.checkpoints.background_save import BackgroundSave
from swift_guard.cluster import attempt, identity
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.waiting import wait_until
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import dist

_STORE_POLL_SECONDS = 0.5
_run_numbers = itertools.count()  # A program can train several times, and each run needs its own keys in the store.


class SaveCoordinator:
    """One rank's view of the saves of one training run. At most one save is in progress."""

    def __init__(self) -> None:
        self.is_pending = False  # A save has returned, and the ranks have not yet agreed on its outcome.
        self._save: BackgroundSave | None = None  # Only on rank 0.
        self._save_count = 0
        self._failure_was_raised = False
        self._pid = os.getpid()
        self._link = Link(f'swift_guard/{attempt.name()}/background-saves/{next(_run_numbers)}/')

    def count_save(self) -> None:
        """Note that a save begins. Every rank calls this."""
        self._save_count += 1

    def start_in_background(self, folder: Path) -> BackgroundSave:
        """On rank 0, start the thread of the current save."""
        self._save = BackgroundSave(folder, save_memory.cap_bytes(), partial(self._publish_end, self._save_count))
        return self._save

    def note_foreground_save(self) -> None:
        """On rank 0, tell the other ranks that the current save has no thread to wait for."""
        self._publish_end(self._save_count)

    def _publish_end(self, number: int) -> None:
        if identity.world_size() > 1:
            with contextlib.suppress(LinkDown):  # The other ranks do not wait for a store that is down.
                self._link.call(lambda store: store.set('ended', number))

    def raise_if_failed(self) -> None:
        """On rank 0, raise if the save has failed. The watchdog then ends the other ranks, with this message."""
        if self._save and self._save.failure:
            self._failure_was_raised = True
            raise SwiftGuardError(self._save.failure)

    def check_before_step(self) -> None:
        """On rank 0, raise if the save has failed, and pause training if the save may be stuck.

        While steps run, the watchdog sees progress. During the pause, it can tell a slow write from a stuck one.
        """
        if self._save is None:
            return
        limit_seconds = settings.HANG_TIMEOUT.get() / 2
        if limit_seconds and self._save.seconds_without_progress() > limit_seconds:
            self._save.wait(
                f'No file of it has been finished for {limit_seconds:g} s, so training is paused. Check the disk.'
            )
        self.raise_if_failed()

    def wait_together(self, reason: str) -> None:
        """Wait for the pending save, and raise on every rank if it has failed. Every rank must call this."""
        failures: list[str | None] = [None]
        if self._save:
            self._save.abandon()  # Megatron's part has ended, so a save that is still open can never be completed.
            self._save.wait(reason)
            failures = [self._save.failure]
        dist.broadcast_object_list(failures, src=0)
        self.is_pending = False
        self._save = None
        if failures[0]:
            raise SwiftGuardError(failures[0])

    def wait_alone(self, error: BaseException, *, can_complete: bool) -> None:
        """Wait for the save before this rank leaves training with `error`. Once any rank has left, the job is killed.

        `can_complete` is False if Megatron is still writing its part, which only all ranks together can finish.
        """
        if os.getpid() != self._pid:  # A forked child that calls sys.exit passes through here too.
            return
        is_success = isinstance(error, SystemExit) and not error.code
        reason = f'{identity.rank_name()} is leaving training with {error!r}.'
        if self._save:
            self._save.abandon()
            self._save.wait(f'The job ends afterwards, because {reason}')
            # The failure has been logged. It replaces only an exit that would look like a success.
            if is_success and not self._failure_was_raised:
                self.raise_if_failed()
        elif self.is_pending and can_complete and not identity.is_rank_zero() and not self._has_ended():
            logger.warning(f'Waiting until rank 0 has written the last checkpoint, because {reason}')
            wait_until(self._has_ended, math.inf, _STORE_POLL_SECONDS)

    def _has_ended(self) -> bool:
        """Ask the store whether rank 0's thread is done with the current save."""
        try:
            return self._link.call(lambda store: store.get('ended')) == self._save_count
        except LinkDown:
            return True
