"""Read what the newest launch wrote to upstream's logging.jsonl: its first step, and its summary.

Every launch in a folder appends to the same log, but replaces args.json. Only the newest launch's lines therefore
belong to the flags in that file.
"""

import json
from pathlib import Path

from swift_guard import files
from swift_guard.run import step_log
from swift_guard.run.step_log import LoggedStep
from swift_guard.upstream import Json

_MAX_SEARCH_BYTES = 16 << 20  # 16 MiB at the end of the log, which is about 30,000 lines
_STEP_1 = b'"iteration": "1/'


def first_step(folder: Path | None) -> LoggedStep | None:
    """Return the newest line of training step 1. Upstream always logs that step alone, whatever --logging_steps is."""
    text = _end_of_log(folder, _MAX_SEARCH_BYTES)
    position = text.rfind(_STEP_1)
    while position >= 0:
        start = text.rfind(b'\n', 0, position) + 1
        end = text.find(b'\n', position)
        if end < 0:
            end = len(text)
        line = _parse(text[start:end])
        if 'loss' in line:  # an evaluation after step 1 has a line of its own
            return step_log.as_step(line)
        position = text.rfind(_STEP_1, 0, start)
    return None


def summary(folder: Path | None) -> Json:
    """Return the line that upstream writes when training ends or raises. It is empty if the launch was killed."""
    last_line = _end_of_log(folder, step_log.SAMPLE_BYTES).rstrip().rpartition(b'\n')[2]
    line = _parse(last_line)
    if 'last_model_checkpoint' not in line:
        return {}
    return line


def _end_of_log(folder: Path | None, max_bytes: int) -> bytes:
    if folder is None:
        return b''
    path = folder / step_log.FILE_NAME
    if not path.is_file():
        return b''
    size = path.stat().st_size
    return files.sample(path, [max(0, size - max_bytes)], min(size, max_bytes))


def _parse(text: bytes) -> Json:
    """Return a line's object, or an empty dict if the line is damaged."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(line, dict):
        return {}
    return line
