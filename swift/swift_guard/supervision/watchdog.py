"""The process that watches one rank. It needs nothing from the rank, which may hold the GIL, be stopped or be dead.

On a healthy job it asks the store two things a tick: how far the job has got, and whether anyone has raised an alarm.
"""

import contextlib
import math
import shlex
import signal
import time
from pathlib import Path

from swift_guard import settings
from swift_guard.cluster import identity, mailbox
from swift_guard.cluster.children import write_log
from swift_guard.cluster.heartbeat import KILL_AFTER_SECONDS
from swift_guard.cluster.link import Link, LinkDown
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import Deadline, wait_until
from swift_guard.device import local_rank
from swift_guard.run import report
from swift_guard.run.phases import FINISHING, START_UP
from swift_guard.supervision import stopping, verdict
from swift_guard.supervision.activity import Activity, StallClock, hang_timeout
from swift_guard.supervision.diagnosis import Diagnosis
from swift_guard.supervision.inspector import RankInspector, RankStatus
from swift_guard.supervision.shared_state import SharedState
from swift_guard.upstream import Json

STOP = 'stop'
MAX_ANSWER_SECONDS = 10
EXIT_AFTER_A_FAILURE_SECONDS = 20
CAUSE_SPEAKS_FIRST_SECONDS = 3  # a rank that only followed waits this long before it raises the alarm
IDLE_SECONDS = 10  # a thread without Python that aborts a rank after so long a standstill is taken for NCCL's
LOST_STORE = 'Lost the rendezvous store on node 0. That node or its launcher is down, or the network to it is.'


def tick_seconds(world_size: int) -> float:
    """Up to 2,000 ranks, this keeps the store to 2,000 requests a second."""
    return min(2.0, max(0.25, world_size / 1000))


def check_in(store: Store, moved: bool, alarm_key: str) -> tuple[int, Json | None]:
    return store.add('progress', int(moved)), store.get(alarm_key)


class Watchdog:
    def __init__(self, shared: SharedState, inspector: RankInspector, link: Link) -> None:
        self._shared, self._inspector, self._link = shared, inspector, link
        self._rank, self._world_size = identity.rank(), identity.world_size()
        self._speaks_for_the_node = local_rank() == 0
        self._timeout = hang_timeout(inspector.device)
        self._activity = Activity(inspector.pid, shared, min(5.0, (self._timeout or 40) / 16))
        self._clock = StallClock(self._timeout)
        self._progress = self._alarms = 0
        self._warned, self._born = False, time.time()
        self._stop_by: Deadline | None = None

    def run(self) -> None:
        self._watch_the_job()
        self._shared.released = True
        self._watch_the_exit()

    def _watch_the_job(self) -> None:
        while True:
            self._sleep(tick_seconds(self._world_size))
            if self._shared.left and not self._shared.raised:
                return self._sign_off()
            try:
                exit_code = self._tick()
            except LinkDown:
                exit_code = self._tick_alone()
            if exit_code:
                mailbox.leave(mailbox.EXIT_CODE, str(exit_code))
                return self._end_the_rank()

    def _sleep(self, seconds: float) -> None:
        time.sleep(0.04)
        wait_until(lambda: self._shared.left or self._inspector.failed(), seconds - 0.04, 0.04)

    def _sign_off(self) -> None:
        with contextlib.suppress(LinkDown):
            self._link.call(lambda store: store.set(f'finished/{self._rank}', True))
            self._link.call(lambda store: store.add('finished', 1))

    def _concern(self) -> Json | None:
        if self._inspector.failed():
            if self._shared.followed and time.time() - self._inspector.failed_at < CAUSE_SPEAKS_FIRST_SECONDS:
                return None
            kind, seconds = verdict.FAILURE, self._clock.seconds
        elif self._stop_by is None and self._shared.can_stop and self._inspector.told_to_stop():
            kind, seconds = STOP, 0.0
        elif self._stop_by is not None and self._stop_by.passed():
            kind, seconds = verdict.OVERDUE, settings.GRACE.get()
        elif self._clock.expired:
            kind, seconds = verdict.HANG, self._clock.seconds
        elif self._clock.unusual and not self._warned:
            kind, seconds = verdict.STALL, self._clock.seconds
        else:
            return None
        return {'kind': kind, 'seconds': seconds, 'rank': self._rank}

    def _note_progress(self, moved: bool) -> None:
        self._clock.tick(self._shared.read('phase'), moved)
        self._warned &= not moved

    def _tick(self) -> int:
        """The job's exit code once it must end, and 0 until then."""
        moved, key = self._activity.moved(), f'alarm/{self._alarms}'
        if moved:
            self._note_progress(True)
        progress, alarm = self._link.call(lambda store: check_in(store, moved, key))
        self._note_progress(progress != self._progress)
        self._progress = progress
        if self._shared.hold and not self._shared.stop_at:
            self._shared.stop_at = self._link.call(stopping.decision)
        if not alarm and (concern := self._concern()):
            alarm = self._link.call(lambda store: store.set_once(key, concern))
        if not alarm:
            return 0
        self._alarms += 1
        return self._begin_to_stop() if alarm['kind'] == STOP else self._inquire(key, alarm)

    def _status(self, *, ending: bool) -> RankStatus:
        return self._inspector.status(idle=self._clock.seconds > IDLE_SECONDS, ending=ending)

    def _begin_to_stop(self) -> int:
        self._stop_by, step = Deadline(settings.GRACE.get()), stopping.hold(self._shared)
        self._link.call(lambda store: stopping.propose(store, self._rank, self._world_size, step))
        return 0

    def _inquire(self, key: str, alarm: Json) -> int:
        patience = max(5.0, settings.HEARTBEAT_TIMEOUT.get())  # after a stall, silence alone ends the job
        if alarm['kind'] != verdict.STALL:
            patience = min(patience, MAX_ANSWER_SECONDS)
        diagnosis = Diagnosis(self._link, key, self._world_size, tick_seconds(self._world_size) / 4, patience)
        self._warned, judges = True, alarm['rank'] == self._rank
        diagnosis.submit(self._status(ending=alarm['kind'] != verdict.STALL))
        if judges:
            diagnosis.judge(alarm)
        summary = diagnosis.summary()
        if judges or self._speaks_for_the_node:  # every node keeps it: they may not share the folder
            self._publish(diagnosis.report(), aloud=self._speaks_for_the_node)
        if summary['kind'] == verdict.STALL:
            return 0
        if summary['kind'] == verdict.OVERDUE:
            mailbox.leave(mailbox.STOPPED)
        with contextlib.suppress(LinkDown):
            diagnosis.close(summary['hearers'])
        return summary['exit_code']

    def _tick_alone(self) -> int:
        """A job can train on without its store, so that alone is no reason to end it."""
        self._note_progress(False)
        concern = self._concern()
        if concern and concern['kind'] == STOP:
            self._stop_by = Deadline(settings.GRACE.get())
            return 0
        cut_off = self._timeout and self._clock.unusual and self._shared.read('phase') not in (*START_UP, FINISHING)
        if not cut_off and (not concern or concern['kind'] == verdict.STALL):
            return 0
        status = self._status(ending=True)
        followed = verdict.follows(status, cut_off=True) and not status.launcher_signal
        own_fault = self._inspector.failed() and not followed
        judged = verdict.judge(verdict.HANG, self._clock.seconds, [status], [])
        if not own_fault:
            judged.update(kind=verdict.FAILURE, verdict=LOST_STORE, exit_code=1)
        if own_fault or self._speaks_for_the_node:
            self._publish(report.stamped(judged, self._rank, conclusive=own_fault), aloud=True)
        return judged['exit_code']

    def _publish(self, whole: report.Report, *, aloud: bool) -> None:
        output_dir, ending = self._shared.read('output_dir'), ''
        with contextlib.suppress(OSError):  # the disk may be what failed
            if output_dir:
                whole = report.with_repeats(whole, Path(output_dir), before=self._born)
                report.save(whole, output_dir)
                ending = f'\nFor every rank: swift-guard why {shlex.quote(output_dir)}'
        text = report.render(whole, brief=True)
        if whole['kind'] == verdict.STALL and self._timeout:
            text += f'\nThe job will be ended after {self._timeout:g} s without progress.'
        if aloud:
            write_log('WARNING' if whole['kind'] == verdict.STALL else 'ERROR', text + ending, on_new_line=True)
        if whole['kind'] != verdict.STALL and (whole['conclusive'] or mailbox.read(mailbox.DIAGNOSIS) is None):
            mailbox.leave(mailbox.DIAGNOSIS, report.last_words(whole, ending))

    def _end_the_rank(self) -> None:
        """A rank that has raised gets to print its traceback. In start-up, a meeting may be about to make it raise."""
        starting = self._shared.read('phase') in START_UP and not self._clock.expired
        seconds = KILL_AFTER_SECONDS + 5 if starting or self._shared.raised else 2
        if not wait_until(lambda: self._shared.left or not self._inspector.alive(), seconds):
            self._inspector.kill()

    def _watch_the_exit(self) -> None:
        """Python waits for threads and children that nothing will end. A program that goes on after training may."""
        limit = EXIT_AFTER_A_FAILURE_SECONDS if self._shared.raised else self._timeout
        self._shared.write('phase', FINISHING)
        if not self._shared.raised:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # for a program that ends its children and waits for them
        wait_until(lambda: self._shared.exiting or not self._inspector.alive(), math.inf, 0.1)
        clock = StallClock(limit)
        while self._inspector.alive() and not clock.expired:
            time.sleep(0.1)
            clock.tick(FINISHING, self._activity.moved())
        if clock.expired:
            write_log(
                'ERROR', f'For {limit:g} s, an idle thread or child has kept {identity.rank_name()} from exiting.'
            )
            if not self._shared.raised:
                mailbox.leave(mailbox.EXIT_CODE, str(verdict.HUNG_EXIT_CODE))
            self._inspector.kill()
