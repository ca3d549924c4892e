"""The main loop of the process that watches one rank.

The watchdog needs no cooperation from its rank, which may hold the GIL, be suspended or be dead. It works in ticks. In
a healthy job, each tick makes two requests to the rendezvous store:

- It reads a counter that every watchdog increments when its rank has made progress. A rank that only waits for a busy
  rank therefore does not count as hung.
- It checks whether any watchdog has raised an alarm.

An alarm is a dict with a `kind`, the `seconds` without progress, and the `rank` of the watchdog that raised it. Every
watchdog handles every alarm, in the same order. A STOP alarm starts the agreement in stopping.py, and any other alarm
starts a diagnosis (diagnosis.py).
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
from swift_guard.supervision import root_cause, stopping
from swift_guard.supervision.activity import Activity, StallClock, hang_timeout
from swift_guard.supervision.diagnosis import Diagnosis, announce_finished
from swift_guard.supervision.inspector import RankInspector, RankStatus
from swift_guard.supervision.shared_state import SharedState
from swift_guard.upstream import Json

# The kind of alarm that SIGTERM causes. The other kinds are also kinds of report.
STOP = 'stop'

# How long a diagnosis waits for the other watchdogs.
MIN_ANSWER_SECONDS = 5.0
MAX_ANSWER_SECONDS = 10
# A follower delays its alarm by this long, so that the watchdog of the rank that failed first can raise the alarm.
FOLLOWER_DELAY_SECONDS = 3
# If a native thread aborts a rank after a pause of this length, that thread is taken to be NCCL's watchdog.
IDLE_SECONDS = 10
# How long a rank that has raised an exception may stay idle while Python shuts down.
EXIT_AFTER_A_FAILURE_SECONDS = 20

# How long a rank gets to end by itself after a diagnosis. The longer time outlasts the barrier's own limit.
_SHORT_WAIT_BEFORE_KILL_SECONDS = 2
_LONG_WAIT_BEFORE_KILL_SECONDS = KILL_AFTER_SECONDS + 5

_MIN_TICK_SECONDS = 0.25
_MAX_TICK_SECONDS = 2.0
_TICKS_PER_SECOND_IN_JOB = 1000
_RANK_POLL_SECONDS = 0.04
_EXIT_POLL_SECONDS = 0.1

# How often the rank's resource usage is sampled.
_MAX_SAMPLE_SECONDS = 5.0
_SAMPLE_SECONDS_WITHOUT_TIMEOUT = 2.5
_MIN_SAMPLES_PER_TIMEOUT = 16

# run/remedies.py finds its advice by the first words.
_LOST_STORE_MESSAGE = 'Lost the rendezvous store on node 0. That node, its launcher or the network to it may be down.'


def tick_seconds(world_size: int) -> float:
    """Return the time between two ticks, which are the rounds of the watchdog's main loop.

    For up to 2,000 ranks, the store gets at most 2,000 requests per second.
    """
    seconds = world_size / _TICKS_PER_SECOND_IN_JOB
    return min(_MAX_TICK_SECONDS, max(_MIN_TICK_SECONDS, seconds))


def check_in(store: Store, made_progress: bool, alarm_key: str) -> tuple[int, Json | None]:
    """Report the rank's progress to the store. Return the job's progress counter, and the alarm if there is one."""
    job_progress = store.add('progress', 1 if made_progress else 0)
    return job_progress, store.get(alarm_key)


def _usage_sample_seconds(timeout: float) -> float:
    """Return the time between two samples of the rank's resource usage, for this hang timeout."""
    if not timeout:
        return _SAMPLE_SECONDS_WITHOUT_TIMEOUT
    return min(_MAX_SAMPLE_SECONDS, timeout / _MIN_SAMPLES_PER_TIMEOUT)


class Watchdog:
    """Watches one rank until the rank's process is gone."""

    def __init__(self, shared: SharedState, inspector: RankInspector, link: Link) -> None:
        self._shared = shared
        self._inspector = inspector
        self._link = link
        self._rank = identity.rank()
        self._world_size = identity.world_size()
        self._logs_for_node = local_rank() == 0
        self._started_at = time.time()

        self._timeout = hang_timeout(inspector.device)
        self._activity = Activity(inspector.pid, shared, _usage_sample_seconds(self._timeout))
        self._clock = StallClock(self._timeout)
        self._job_progress = 0  # the store's progress counter at the previous tick

        self._handled_alarms = 0
        self._stall_was_reported = False  # each pause gets only one warning
        self._grace_deadline: Deadline | None = None  # set once the job is stopping after SIGTERM

    def run(self) -> None:
        self._watch_run()
        self._shared.watchdog_done = True
        self._watch_exit()

    # While the rank runs.

    def _watch_run(self) -> None:
        """Check the rank and the job repeatedly, until the rank has finished its run or the job must end."""
        while True:
            self._sleep_until_next_tick()
            if self._shared.run_ended and not self._shared.raised:
                with contextlib.suppress(LinkDown):
                    announce_finished(self._link, self._rank)
                return

            try:
                exit_code = self._tick()
            except LinkDown:
                exit_code = self._tick_without_store()
            if exit_code:
                # Leave the note first. The launcher reads it as soon as the ranks have ended.
                mailbox.leave(mailbox.EXIT_CODE, str(exit_code))
                self._end_rank()
                return

    def _sleep_until_next_tick(self) -> None:
        """Sleep for one tick, but wake up early if the rank ends or fails."""
        # Always sleep a little. After a failure the wait below returns at once, and the loop would spin.
        time.sleep(_RANK_POLL_SECONDS)
        remaining_seconds = tick_seconds(self._world_size) - _RANK_POLL_SECONDS
        wait_until(
            lambda: self._shared.run_ended or self._inspector.has_failed(), remaining_seconds, _RANK_POLL_SECONDS
        )

    def _tick(self) -> int:
        """Exchange progress with the other watchdogs, and raise or handle an alarm.

        Return the job's exit code if the job must end, and 0 otherwise.
        """
        alarm_key = f'alarm/{self._handled_alarms}'
        rank_made_progress = self._activity.made_progress()
        # Record the rank's own progress before calling the store. If that call fails, the progress must still count.
        if rank_made_progress:
            self._advance_clock(made_progress=True)
        job_progress, alarm = self._link.call(lambda store: check_in(store, rank_made_progress, alarm_key))
        self._advance_clock(made_progress=job_progress != self._job_progress)
        self._job_progress = job_progress

        if self._shared.pause_requested and not self._shared.stop_step:
            self._shared.stop_step = self._link.call(stopping.agreed_step)

        if not alarm:
            new_alarm = self._find_reason_for_alarm()
            if new_alarm is None:
                return 0
            # Several watchdogs can raise an alarm at once. The first one wins, and the others handle that one. If
            # their own reason remains, they raise it at a later tick.
            alarm = self._link.call(lambda store: store.set_once(alarm_key, new_alarm))

        self._handled_alarms += 1
        if alarm['kind'] == STOP:
            self._propose_stop()
            return 0
        return self._diagnose(alarm_key, alarm)

    def _advance_clock(self, *, made_progress: bool) -> None:
        self._clock.tick(self._shared.read('phase'), made_progress)
        if made_progress:
            self._stall_was_reported = False

    def _find_reason_for_alarm(self) -> Json | None:
        """Return the alarm that this watchdog should raise now, or None."""
        if self._inspector.has_failed():
            seconds_since_failure = time.time() - self._inspector.failed_at
            if self._shared.followed and seconds_since_failure < FOLLOWER_DELAY_SECONDS:
                return None
            return self._make_alarm(root_cause.FAILURE, self._clock.seconds)

        if self._grace_deadline is None:
            if self._shared.catches_sigterm and self._inspector.was_told_to_stop():
                return self._make_alarm(STOP, 0.0)
        elif self._grace_deadline.passed():
            return self._make_alarm(root_cause.OVERDUE, settings.GRACE.get())

        if self._clock.is_hung:
            return self._make_alarm(root_cause.HANG, self._clock.seconds)
        if self._clock.is_stalled and not self._stall_was_reported:
            return self._make_alarm(root_cause.STALL, self._clock.seconds)
        return None

    def _make_alarm(self, kind: str, seconds: float) -> Json:
        return {'kind': kind, 'seconds': seconds, 'rank': self._rank}

    def _propose_stop(self) -> None:
        """Start the grace period, and propose the step after which all ranks save and stop."""
        self._grace_deadline = Deadline(settings.GRACE.get())
        step = stopping.request_pause(self._shared)
        self._link.call(lambda store: stopping.propose_step(store, self._rank, self._world_size, step))

    def _diagnose(self, alarm_key: str, alarm: Json) -> int:
        """Take part in the diagnosis of an alarm. Return the job's exit code, or 0 if the job continues."""
        is_warning = alarm['kind'] == root_cause.STALL
        raised_here = alarm['rank'] == self._rank
        self._stall_was_reported = True

        # After a stall, a missing answer would by itself end the job, so the other watchdogs get the full heartbeat
        # timeout. After any other alarm the job ends anyway, and a long wait would only delay that.
        answer_seconds = max(MIN_ANSWER_SECONDS, settings.HEARTBEAT_TIMEOUT.get())
        if not is_warning:
            answer_seconds = min(answer_seconds, MAX_ANSWER_SECONDS)
        poll_seconds = tick_seconds(self._world_size) / 4
        diagnosis = Diagnosis(self._link, alarm_key, self._world_size, poll_seconds, answer_seconds)

        diagnosis.submit(self._rank_status(ending=not is_warning))
        if raised_here:
            diagnosis.write_report(alarm)
        summary = diagnosis.summary()
        # Every node saves the report, because the nodes may not share the output folder.
        if raised_here or self._logs_for_node:
            self._publish(diagnosis.report(), log=self._logs_for_node)

        # The summary's kind counts from here on. A stall becomes a failure if a node did not answer.
        if summary['kind'] == root_cause.STALL:
            return 0
        if summary['kind'] == root_cause.OVERDUE:
            mailbox.leave(mailbox.STOPPED)  # the job was told to stop, so the launcher must not restart it
        with contextlib.suppress(LinkDown):
            diagnosis.close(summary['hearers'])
        return summary['exit_code']

    def _tick_without_store(self) -> int:
        """Decide without the other watchdogs whether to end the rank. Return the job's exit code, or 0 to continue.

        Training itself does not need the store, so losing the store is by itself no reason to end a job.
        """
        self._advance_clock(made_progress=False)
        alarm = self._find_reason_for_alarm()
        if alarm is not None and alarm['kind'] == STOP:
            # The ranks cannot agree on a step. They continue until the grace period is over.
            self._grace_deadline = Deadline(settings.GRACE.get())
            return 0

        must_end = alarm is not None and alarm['kind'] != root_cause.STALL
        if not must_end and not self._is_cut_off():
            return 0

        status = self._rank_status(ending=True)
        is_follower = root_cause.is_follower(status, cut_off=True) and not status.launcher_signal
        knows_the_cause = self._inspector.has_failed() and not is_follower
        findings = root_cause.diagnose(root_cause.HANG, self._clock.seconds, [status], [])
        if not knows_the_cause:
            findings.update(kind=root_cause.FAILURE, verdict=_LOST_STORE_MESSAGE, exit_code=1)
        if knows_the_cause or self._logs_for_node:
            self._publish(report.with_metadata(findings, self._rank, conclusive=knows_the_cause), log=True)
        return findings['exit_code']

    def _is_cut_off(self) -> bool:
        """Return whether node 0 counts as gone, because the job has also stalled. Call this if the store is lost."""
        if not self._timeout or not self._clock.is_stalled:
            return False
        # During start-up the store may not exist yet, and at the end node 0 may simply have finished first.
        return self._shared.read('phase') not in (*START_UP, FINISHING)

    def _rank_status(self, *, ending: bool) -> RankStatus:
        return self._inspector.status(idle=self._clock.seconds > IDLE_SECONDS, ending=ending)

    def _publish(self, failure_report: report.Report, *, log: bool) -> None:
        """Save the report, log it if `log` is set, and give it to the launcher, which prints it again at the end."""
        is_warning = failure_report['kind'] == root_cause.STALL
        output_dir = self._shared.read('output_dir')
        footer = ''
        if output_dir:
            with contextlib.suppress(OSError):  # the disk may be what has failed
                failure_report = report.with_repeats(failure_report, Path(output_dir), before=self._started_at)
                report.save(failure_report, output_dir)
                footer = f'\nTo see the state of every rank, run: swift-guard why {shlex.quote(output_dir)}'

        text = report.render(failure_report, brief=True)
        if is_warning and self._timeout:
            text += (
                f'\nThe job is still running. It will be ended after {self._timeout:g} s without progress '
                '(SWIFT_GUARD_HANG_TIMEOUT).'
            )
        if log:
            write_log('WARNING' if is_warning else 'ERROR', text + footer, on_new_line=True)

        if is_warning:
            return
        # A report that knows only about the lost store must not replace one that names the cause.
        if failure_report['conclusive'] or mailbox.read(mailbox.DIAGNOSIS) is None:
            mailbox.leave(mailbox.DIAGNOSIS, report.render_final_message(failure_report, footer))

    # After the run.

    def _end_rank(self) -> None:
        """Give the rank some time to end by itself, and then kill it."""
        # A rank that has raised needs time to print its traceback. During start-up, the barrier may be about to make
        # the rank raise.
        may_be_in_barrier = self._shared.read('phase') in START_UP and not self._clock.is_hung
        seconds = _SHORT_WAIT_BEFORE_KILL_SECONDS
        if may_be_in_barrier or self._shared.raised:
            seconds = _LONG_WAIT_BEFORE_KILL_SECONDS

        ended_by_itself = wait_until(lambda: self._shared.run_ended or not self._inspector.is_alive(), seconds)
        if not ended_by_itself:
            self._inspector.kill()

    def _watch_exit(self) -> None:
        """Kill the rank if it hangs while Python shuts down.

        Before Python exits, it waits for threads and child processes, and some of those never end.
        """
        timeout = EXIT_AFTER_A_FAILURE_SECONDS if self._shared.raised else self._timeout
        self._shared.write('phase', FINISHING)  # in this phase, I/O counts as progress
        if not self._shared.raised:
            # After training, a program may terminate all of its children and wait for them. The watchdog is one.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

        # A program may continue with other work after training, for any length of time.
        wait_until(
            lambda: self._shared.interpreter_exiting or not self._inspector.is_alive(), math.inf, _EXIT_POLL_SECONDS
        )

        clock = StallClock(timeout)
        while self._inspector.is_alive() and not clock.is_hung:
            time.sleep(_EXIT_POLL_SECONDS)
            clock.tick(FINISHING, self._activity.made_progress())
        if not clock.is_hung:
            return

        write_log(
            'ERROR',
            f'Something has kept {identity.rank_name()} from exiting for {timeout:g} s, probably an idle thread or '
            'child process. The rank will now be killed. Check that your plugins end their threads and processes.',
        )
        if not self._shared.raised:
            mailbox.leave(mailbox.EXIT_CODE, str(root_cause.HUNG_EXIT_CODE))
        self._inspector.kill()
