"""Read the JSON-lines files in a run's folder.

A job may be writing these files, or may have been killed while it wrote. So lines that are cut off or damaged are
skipped, and no value in a line is trusted to have the right type.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from swift_guard.errors import SwiftGuardError
from swift_guard.run import step_log
from swift_guard.run.step_log import LoggedStep, as_number
from swift_guard.upstream import Json

FORMAT_VERSION = 1  # the newest version that this release can read
MAX_FILE_BYTES = 1 << 30  # 1 GiB
MAX_LINE_BYTES = 16 << 20  # 16 MiB

_SECONDS_PER_UNIT = {'d': 86400, 'h': 3600, 'm': 60, 's': 1}


def _has_newer_format(content: Json) -> bool:
    version = as_number(content.get('format_version')) or 0
    return version > FORMAT_VERSION


def require_known_format(content: Json, path: Path) -> None:
    """Raise if this content of the file `path` has the format of a newer swift-guard."""
    if _has_newer_format(content):
        raise SwiftGuardError(f'{path} was written by a newer swift-guard. Upgrade swift-guard to read this file.')


def _json_objects(path: Path) -> Iterator[Json]:
    """Yield each line of the file that is a valid JSON object."""
    with path.open('rb') as file:
        for line in iter(lambda: file.readline(MAX_LINE_BYTES), b''):
            try:
                content = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(content, dict):
                yield content


def read_lines(path: Path) -> Iterator[Json]:
    """Yield the readable lines of a file, if it exists. Raise if it is too large or from a newer swift-guard."""
    if not path.is_file():
        return
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SwiftGuardError(
            f'{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Run the report on a copy of the folder in which this '
            'file has only its last lines.'
        )
    has_known_lines = False
    newer_lines = []
    for content in _json_objects(path):
        if not _has_newer_format(content):
            has_known_lines = True
            yield content
            continue
        # One such line among known ones has a damaged version number. A newer release writes several.
        newer_lines.append(content)
        if len(newer_lines) > 1:
            require_known_format(content, path)
    if newer_lines and not has_known_lines:
        require_known_format(newer_lines[0], path)


def logged_steps(folder: Path) -> Iterator[LoggedStep]:
    """Yield the lines of upstream's log that belong to a step."""
    for line in read_lines(folder / step_log.FILE_NAME):
        step = step_log.as_step(line)
        if step:
            yield step


def elapsed_seconds(line: Json, step: int, first_step: int) -> float:
    """Return the seconds from the start of training to this line of upstream's log.

    Upstream rounds `elapsed_time` to seconds. The mean step time gives a more exact value, but only if `first_step` is
    the step at which the launch began. So the exact value is used where the two agree.
    """
    rounded = 0
    for count, unit in re.findall(r'(\d{1,9})([dhms])', str(line.get('elapsed_time'))):
        rounded += int(count) * _SECONDS_PER_UNIT[unit]
    mean_step_seconds = as_number(line.get('train_speed(s/it)')) or 0
    exact = mean_step_seconds * (step - first_step)
    return exact if abs(exact - rounded) <= 1 else rounded
