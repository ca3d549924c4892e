"""A job's starts, and what each spent its time on."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from swift_guard.run import timeline
from swift_guard.telemetry.reporting import records
from swift_guard.telemetry.reporting.command import Command
from swift_guard.telemetry.reporting.records import number
from swift_guard.upstream import Json

PARTS = ('start_up', 'data', 'steps', 'evaluation', 'saves', 'lost_work', 'between_starts')
START_UP, DATA, STEPS, EVALUATION, SAVES, LOST, DOWN = PARTS
_PAUSES = {'save': SAVES, 'evaluation': EVALUATION}


@dataclass
class Start:
    folder: Path
    began: float | None = None  # None where only upstream's log tells of it
    ended: float = 0
    first_step: int | None = None  # the step that it resumed from. None until it trains
    last_step: int = 0
    outcome: str | None = None
    preparing: float = 0
    spent: list[tuple[int, str, float]] = field(default_factory=list)  # the step that it led to, the part, seconds
    saves: list[int] = field(default_factory=list)
    slow: list[Json] = field(default_factory=list)
    facts: Json = field(default_factory=dict)
    command: Command = field(default_factory=lambda: Command({}, {}))  # known only for a folder's last launch

    def spend(self, time: float, part: str) -> None:
        self.spent.append((self.last_step, part, max(0, time - self.ended)))
        self.ended = max(time, self.ended)

    def take(self, event: Json, time: float) -> None:
        """Every second since the event before goes to one part."""
        kind, step = event.get('event'), int(number(event.get('step')) or 0)
        seconds = number(event.get('seconds')) or 0
        if kind == 'data':
            self.spend(time - seconds, START_UP)
            self.spend(time, DATA)
            self.preparing += seconds
        elif kind == 'ready':
            self.spend(time, START_UP)
            self.first_step, self.last_step, self.facts = step, step, {**self.facts, **event}
        elif kind == 'step':
            self.last_step = step
            self.spend(min(time, self.ended + (number(event.get('data_wait')) or 0)), DATA)
            self.spend(time, STEPS)
        elif kind in ('save', 'evaluation'):
            self.spend(time - seconds, STEPS)
            self.spend(time, _PAUSES[kind])
            self.saves += [step] if kind == 'save' else []
        elif kind == 'slow':
            self.slow.append(event)
        elif kind in ('end', 'exit'):
            self.outcome = self.outcome or str(event.get('outcome', 'failed'))
            self.spend(time, LOST if self.outcome == 'failed' else START_UP)

    def fail_at(self, time: float) -> None:
        self.outcome = self.outcome or 'failed'
        self.spend(time, LOST)

    def parts(self, kept_until: int) -> dict[str, float]:
        """What followed the step `kept_until` was thrown away."""
        totals: dict[str, float] = defaultdict(float)
        for step, part, seconds in self.spent:
            totals[LOST if step > kept_until and part != START_UP else part] += seconds
        return totals


def _from_the_timeline(folder: Path) -> list[Start]:
    starts: list[Start] = []
    for event in records.lines(folder / timeline.FILE_NAME):
        if (time := number(event.get('time'))) is None:
            continue
        if event.get('event') == 'start':
            # A launcher that restarts its ranks is older than they are.
            began = max(min(time, number(event.get('launched')) or time), starts[-1].ended if starts else 0)
            starts.append(Start(folder, began, began, facts=event))
            starts[-1].spend(time, START_UP)
        elif starts:
            starts[-1].take(event, time)
    return starts


def _from_the_log(folder: Path, before: int | None) -> list[Start]:
    """Upstream's clock begins at 0 in each start, and its steps' times hold the saves."""
    starts: list[Start] = []
    for step, last, line in records.logged(folder):
        if before is not None and step > before:
            break
        start = starts[-1] if starts else None
        evaluation = any(name.startswith('eval_') for name in line) and 'grad_norm' not in line
        went_back = start and (step < start.last_step + (not evaluation))
        if not start or went_back or records.elapsed(line, step, start.first_step or 0) < start.ended - 1:
            speed, seconds = number(line.get('train_speed(s/it)')), records.elapsed(line, step, step)
            first = 0 if step == 1 else max(0, step - max(1, round(seconds / speed) if speed else 1))
            starts.append(start := Start(folder, first_step=first, facts={'last_step': last}))
        start.last_step, start.outcome = step, 'finished' if step >= last else None
        start.spend(records.elapsed(line, step, start.first_step or 0), EVALUATION if evaluation else STEPS)
    return starts


def of_a_folder(folder: Path) -> list[Start]:
    """Return the folder's launches, oldest first. Any that only upstream's log tells of come first."""
    ours = _from_the_timeline(folder)
    resumed = next((start.first_step for start in ours if start.first_step is not None), None)
    if ours and not resumed:
        return ours
    return [*_from_the_log(folder, resumed), *ours]
