"""Read the lines of upstream's logging.jsonl. The job may have been killed, so damaged lines are skipped."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from swift_guard import files
from swift_guard.upstream import Json

FILE_NAME = 'logging.jsonl'

SAMPLE_BYTES = 32 << 10  # 32 KiB at each end of the log, which is about 50 to 100 lines
_MAX_MAGNITUDE = 1e300  # a larger number is damaged, and could overflow in a sum


class LoggedStep(NamedTuple):
    """One line of upstream's log, which has an `iteration` such as '20/100'."""

    step: int
    planned_steps: int
    line: Json

    def number(self, name: str) -> float | None:
        """Return a logged value, or None if the line has no finite number under this name."""
        return as_number(self.line.get(name))


def as_number(value: Any) -> float | None:
    """Return the value if it is a finite int or float, and otherwise None."""
    if type(value) in (int, float) and abs(value) < _MAX_MAGNITUDE and math.isfinite(value):
        return value
    return None


def as_step(line: Json) -> LoggedStep | None:
    """Return a line with its step, or None if the line belongs to no step."""
    match = re.fullmatch(r'(\d{1,12})/(\d{1,12})', str(line.get('iteration')))
    if match is None:
        return None
    return LoggedStep(int(match[1]), int(match[2]), line)


def first_steps(folder: Path) -> list[LoggedStep]:
    """Return the steps in the first SAMPLE_BYTES of a run's log."""
    path = folder / FILE_NAME
    if not path.is_file():
        return []
    return _steps_from(path, 0)


def last_steps(folder: Path) -> list[LoggedStep]:
    """Return the steps in the last SAMPLE_BYTES of a run's log."""
    path = folder / FILE_NAME
    if not path.is_file():
        return []
    return _steps_from(path, max(0, path.stat().st_size - SAMPLE_BYTES))


def _steps_from(path: Path, offset: int) -> list[LoggedStep]:
    steps = []
    for text in files.sample(path, [offset], SAMPLE_BYTES).splitlines():
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            continue
        step = as_step(line) if isinstance(line, dict) else None
        if step:
            steps.append(step)
    return steps
