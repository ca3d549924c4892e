"""Split a folder's records into launches, and each launch's wall time into parts.

The timeline is the main source. A launch without a timeline, such as one of unpatched ms-swift, is reconstructed from
upstream's log as far as that is possible.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from swift_guard.run import timeline
from swift_guard.run.step_log import LoggedStep, as_number
from swift_guard.telemetry.reporting import records
from swift_guard.telemetry.reporting.command import Command
from swift_guard.upstream import Json

# The parts of the wall time. The values are the keys of `time` in the report's JSON.
START_UP = 'start_up'  # also the time from the last save to the exit
DATA = 'data'
STEPS = 'steps'
EVALUATION = 'evaluation'
SAVES = 'saves'
LOST_WORK = 'lost_work'
BETWEEN_LAUNCHES = 'between_starts'
PARTS = (START_UP, DATA, STEPS, EVALUATION, SAVES, LOST_WORK, BETWEEN_LAUNCHES)


class Interval(NamedTuple):
    """A period of a launch that was spent on one of `PARTS`, such as steps or saves."""

    step: int  # the step that this time was spent on, or the last step before it
    part: str
    seconds: float


@dataclass
class Launch:
    """One execution of the training command."""

    folder: Path
    began: float | None = None  # a Unix time, or None if the launch is known only from upstream's log
    ended: float = 0  # the time of the last record. Without `began`, this counts from the start of training
    first_step: int | None = None  # the step that the launch resumed from, or None if it never began to train
    last_step: int = 0  # the last step that the launch finished
    outcome: str | None = None  # 'finished', 'stopped' or 'failed', or None if no end is recorded
    data_preparation_seconds: float = 0
    intervals: list[Interval] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)  # the steps of the checkpoints
    avoidable_merge_seconds: float = 0  # of the saves whose merged copy SWIFT_GUARD_MERGE could have left out
    slow_rank_events: list[Json] = field(default_factory=list)
    facts: Json = field(default_factory=dict)  # the fields of the `start` and `ready` events
    command: Command = field(default_factory=lambda: Command({}, {}))  # known only for a folder's last launch

    @property
    def began_training(self) -> bool:
        return self.first_step is not None

    def spend_until(self, time: float, part: str) -> None:
        """Count the seconds from the launch's last record until `time` as spent on `part`, which is one of `PARTS`."""
        self.intervals.append(Interval(self.last_step, part, max(0, time - self.ended)))
        self.ended = max(time, self.ended)

    def add_event(self, event: Json, time: float) -> None:
        """Apply a timeline event that ended at `time`, and divide the time since the previous event among `PARTS`."""
        kind = event.get('event')
        step = int(as_number(event.get('step')) or 0)
        seconds = as_number(event.get('seconds')) or 0
        if kind == 'data':
            self.spend_until(time - seconds, START_UP)
            self.spend_until(time, DATA)
            self.data_preparation_seconds += seconds
        elif kind == 'ready':
            self.spend_until(time, START_UP)
            self.first_step = step
            self.last_step = step
            self.facts = {**self.facts, **event}
        elif kind == 'step':
            self.last_step = step
            data_wait = as_number(event.get('data_wait')) or 0
            self.spend_until(min(time, self.ended + data_wait), DATA)
            self.spend_until(time, STEPS)
        elif kind == 'save':
            self.spend_until(time - seconds, STEPS)
            self.spend_until(time, SAVES)
            self.saves.append(step)
            if event.get('avoidable_merge') is True:
                self.avoidable_merge_seconds += seconds
        elif kind == 'evaluation':
            self.spend_until(time - seconds, STEPS)
            self.spend_until(time, EVALUATION)
        elif kind == 'slow':
            self.slow_rank_events.append(event)
        elif kind in ('end', 'exit'):
            # The last rank writes `end`, and then the launcher writes `exit`. Without `end`, that rank was killed.
            self.outcome = self.outcome or str(event.get('outcome', 'failed'))
            self.spend_until(time, LOST_WORK if self.outcome == 'failed' else START_UP)

    def fail_at(self, time: float) -> None:
        """Extend the launch to the time at which its failure was diagnosed."""
        self.outcome = self.outcome or 'failed'
        self.spend_until(time, LOST_WORK)

    def seconds_by_part(self, last_kept_step: int) -> dict[str, float]:
        """Add up the intervals by part. The time after `last_kept_step` was thrown away, and counts as lost work."""
        totals: dict[str, float] = defaultdict(float)
        for step, part, seconds in self.intervals:
            if step > last_kept_step and part != START_UP:
                part = LOST_WORK
            totals[part] += seconds
        return totals


def _from_timeline(folder: Path) -> list[Launch]:
    """Return the launches that the folder's timeline records."""
    launches: list[Launch] = []
    for event in records.read_lines(folder / timeline.FILE_NAME):
        time = as_number(event.get('time'))
        if time is None:
            continue
        if event.get('event') == 'start':
            launched = min(time, as_number(event.get('launched')) or time)
            # A launcher that restarts its ranks is older than they are, and `launched` is the launcher's start.
            previous_end = launches[-1].ended if launches else 0
            began = max(launched, previous_end)
            launch = Launch(folder, began=began, ended=began, facts=event)
            launch.spend_until(time, START_UP)
            launches.append(launch)
        elif launches:
            launches[-1].add_event(event, time)
    return launches


def _is_evaluation(line: Json) -> bool:
    return any(name.startswith('eval_') for name in line) and 'grad_norm' not in line


def _continues(launch: Launch, step: int, line: Json, is_evaluation: bool) -> bool:
    """Return whether a line of upstream's log belongs to this launch: neither its step nor its clock goes back."""
    # An evaluation is logged with the number of the step before it.
    earliest_step = launch.last_step if is_evaluation else launch.last_step + 1
    if step < earliest_step:
        return False
    elapsed = records.elapsed_seconds(line, step, launch.first_step or 0)
    return elapsed >= launch.ended - 1  # upstream rounds the time to seconds


def _estimate_first_step(logged: LoggedStep) -> int:
    """Estimate the step that a launch resumed from, by the elapsed time and mean step time of its first log line."""
    if logged.step == 1:
        return 0
    steps_trained = 1
    mean_step_seconds = as_number(logged.line.get('train_speed(s/it)'))
    if mean_step_seconds:
        elapsed = records.elapsed_seconds(logged.line, logged.step, logged.step)
        steps_trained = max(1, round(elapsed / mean_step_seconds))
    return max(0, logged.step - steps_trained)


def _from_upstream_log(folder: Path, until_step: int | None) -> list[Launch]:
    """Reconstruct launches from logging.jsonl, whose clock starts at 0 in each launch and counts saves as step time."""
    launches: list[Launch] = []
    for logged in records.logged_steps(folder):
        step, planned_steps, line = logged
        if until_step is not None and step > until_step:
            break
        is_evaluation = _is_evaluation(line)
        if not launches or not _continues(launches[-1], step, line, is_evaluation):
            launches.append(Launch(folder, first_step=_estimate_first_step(logged), facts={'last_step': planned_steps}))

        launch = launches[-1]
        launch.last_step = step
        launch.outcome = 'finished' if step >= planned_steps else None
        elapsed = records.elapsed_seconds(line, step, launch.first_step or 0)
        launch.spend_until(elapsed, EVALUATION if is_evaluation else STEPS)
    return launches


def read_folder(folder: Path) -> list[Launch]:
    """Return the folder's launches, oldest first. The launches that only upstream's log records come first."""
    with_timeline = _from_timeline(folder)
    first_steps = [launch.first_step for launch in with_timeline if launch.began_training]
    resumed_step = first_steps[0] if first_steps else None
    if with_timeline and not resumed_step:
        return with_timeline
    # There is no timeline, or the timeline begins with the resume of a launch that kept none.
    return [*_from_upstream_log(folder, resumed_step), *with_timeline]
