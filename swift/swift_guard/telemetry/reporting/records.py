"""Read the files of a run's folder. Lines that are cut off or damaged are passed over, as a job may be writing."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swift_guard.errors import SwiftGuardError
from swift_guard.upstream import Json

MAX_FILE_BYTES, MAX_LINE_BYTES, FORMAT_VERSION = 1 << 30, 16 << 20, 1
LOG = 'logging.jsonl'
_UNITS = {'d': 86400, 'h': 3600, 'm': 60, 's': 1}


def _is_newer(content: Json) -> bool:
    return (number(content.get('format_version')) or 0) > FORMAT_VERSION


def require_known(content: Json, path: Path) -> None:
    if _is_newer(content):
        raise SwiftGuardError(f'{path} was written by a newer swift-guard. Upgrade it.')


def lines(path: Path) -> Iterator[Json]:
    if not path.is_file():
        return
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SwiftGuardError(f'{path} has over {MAX_FILE_BYTES >> 30} GiB. Report on a copy that has only its end.')
    known = 0
    newer = []
    with path.open('rb') as file:
        while line := file.readline(MAX_LINE_BYTES):
            try:
                content = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if not isinstance(content, dict):
                continue
            if not _is_newer(content):
                known += 1
                yield content
                continue
            # One such line among known ones has a damaged version number. A newer release writes several.
            newer.append(content)
            if len(newer) > 1:
                require_known(content, path)
    if newer and not known:
        require_known(newer[0], path)


def number(value: Any) -> float | None:
    """None for anything else, and for what is not finite."""
    return value if type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value) else None


def logged(folder: Path) -> Iterator[tuple[int, int, Json]]:
    """The step, the last step and the line, from upstream's log."""
    for line in lines(folder / LOG):
        if found := re.fullmatch(r'(\d{1,12})/(\d{1,12})', str(line.get('iteration'))):
            yield int(found[1]), int(found[2]), line


def elapsed(line: Json, step: int, first_step: int) -> float:
    """Upstream rounds it to seconds. Its mean step is exact, where the start of the count is known."""
    rounded = sum(
        int(count) * _UNITS[unit] for count, unit in re.findall(r'(\d{1,9})([dhms])', str(line.get('elapsed_time')))
    )
    exact = (number(line.get('train_speed(s/it)')) or 0) * (step - first_step)
    return exact if abs(exact - rounded) <= 1 else rounded
