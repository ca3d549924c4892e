"""Report the rows that cannot be trained on, each with its file, line and reason.

A `Finding` describes one such row. `DatasetProblems` collects the findings and warnings about one dataset, and logs
them. The dropped rows of all datasets are also listed in OUTPUT_DIR/swift_guard_dropped_rows.jsonl.

A finding's `reason` is a released JSON value, on which users' programs may match. Do not reword one.
"""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.errors import SwiftGuardError
from swift_guard.files import try_lock
from swift_guard.log import logger, printable, warn_once
from swift_guard.run import file_names
from swift_guard.upstream import Json

FORMAT_VERSION = 1

# The reasons for rows that fail to encode. Every other reason is the message of an `UnusableRow`.
TOO_LONG = 'It is longer than --max_length'
REFUSED = 'ms-swift refuses it'
MISSING_MEDIA = 'A media file is missing'
UNREADABLE_MEDIA = 'A media file cannot be read'
NO_VIDEO_DECODER = 'No working video decoder is installed'

# Limits that keep the log short. The file lists every dropped row.
_MAX_REASONS_SHOWN = 10
_MAX_ROWS_SHOWN_PER_REASON = 5
_MAX_ROWS_SHOWN = 10  # where each row gets its own line
_MAX_DETAIL_CHARACTERS = 200
_MAX_UNANSWERED_ROWS = 1000  # a dataset for GRPO has no answer in any row

_LOCK_WAIT_SECONDS = 2  # after this wait a row is appended without the lock, and may be listed twice

RowKey = tuple[str, int | None, int]  # a row's file, line number and row number


class UnusableRow(Exception):
    """The row cannot be trained on. The message becomes its `reason`, so it must be the same for all such rows."""


class Finding(NamedTuple):
    """One row that cannot be trained on, and why. The fields are the keys of a line in the list of dropped rows."""

    file: str
    line: int | None  # None for rows that upstream has read
    row: int  # counted from 1
    reason: str
    detail: str = ''

    @classmethod
    def from_error(cls, error: Exception, file: str, line: int | None, row: int) -> 'Finding':
        """Describe a row that raised `error`.

        Upstream's messages quote the row, so rows cannot be grouped by them. Such a message becomes the `detail`.
        """
        message = str(error)[:_MAX_DETAIL_CHARACTERS]
        message = message.encode(errors='backslashreplace').decode()  # a lone surrogate cannot be written as UTF-8
        if type(error).__name__ == 'MaxLengthError':
            return cls(file, line, row, TOO_LONG, message)
        if isinstance(error, UnusableRow):
            return cls(file, line, row, message)
        return cls(file, line, row, REFUSED, f'{type(error).__name__}: {message}')

    @property
    def key(self) -> RowKey:
        return self.file, self.line, self.row

    @property
    def position(self) -> str:
        """Return where the row is in its file, as text for the user."""
        if self.line is None:
            return f'row {self.row} after shuffling'
        if self.row > self.line:  # some line holds several rows, so the line alone does not identify the row
            return f'line {self.line} (row {self.row})'
        return f'line {self.line}'

    def as_line(self) -> str:
        """Return the finding as a line of the list of dropped rows."""
        return json.dumps({'format_version': FORMAT_VERSION, **self._asdict()}, ensure_ascii=False) + '\n'

    def __str__(self) -> str:
        text = f'{self.file}, {self.position}: {self.reason}'
        if self.detail:
            text += f' ({self.detail!r})'
        return f'{text}.'


def _in_file_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.file, finding.row))


def _count_by_reason(findings: list[Finding]) -> str:
    """Return one line per file and reason, with the number of rows and the first few of them. Large groups go first."""
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in _in_file_order(findings):
        groups[finding.file, finding.reason].append(finding)
    largest_first = sorted(groups.values(), key=len, reverse=True)

    lines = []
    for group in largest_first[:_MAX_REASONS_SHOWN]:
        first = group[0]
        positions = ', '.join(finding.position for finding in group[:_MAX_ROWS_SHOWN_PER_REASON])
        if len(group) > _MAX_ROWS_SHOWN_PER_REASON:
            positions += ', ...'
        line = f'  {len(group)} in {first.file}: {first.reason} ({positions}).'
        if first.detail:
            line += f' Details of the first row: {first.detail!r}'
        lines.append(line)
    return '\n'.join(lines)


def list_first_rows(findings: list[Finding]) -> str:
    """Return a line for each of the first findings, with its own detail, such as the path of a missing file."""
    shown = _in_file_order(findings)[:_MAX_ROWS_SHOWN]
    lines = [f'  {printable(str(finding))}' for finding in shown]
    if len(findings) > len(shown):
        lines.append(f'  And {len(findings) - len(shown)} more.')
    return '\n'.join(lines)


def remedies(findings: list[Finding]) -> str:
    """Return what the user can do about these rows, which failed to encode."""
    reasons = {finding.reason for finding in findings}
    advice = []
    if MISSING_MEDIA in reasons:
        searched = f'the working folder, {os.getcwd()}'
        root = os.environ.get('ROOT_IMAGE_DIR')
        if root:
            searched += f', and then in ROOT_IMAGE_DIR ({root})'
        advice.append(
            f'Relative paths are looked for in {searched}. '
            'Correct the paths, or set ROOT_IMAGE_DIR to the folder that they start from.'
        )
    if UNREADABLE_MEDIA in reasons:
        advice.append('Replace the damaged media files, or check that this user may read them.')
    if NO_VIDEO_DECODER in reasons:
        advice.append(
            'To read videos, run `pip install decord2` on every node. That package provides the module `decord`. '
            'If FORCE_QWENVL_VIDEO_READER is set, or if torchcodec is installed and does not load, also set '
            'FORCE_QWENVL_VIDEO_READER=decord.'
        )
    if TOO_LONG in reasons:
        advice.append('Raise --max_length, or add --truncation_strategy right to cut off the end of long rows.')
    return ' '.join(advice) or 'Fix or remove these rows.'


def _media_details(findings: list[Finding]) -> str:
    """Return further lines for a summary, which name each row's media files. Empty if no media file is at fault."""
    media_reasons = (MISSING_MEDIA, UNREADABLE_MEDIA, NO_VIDEO_DECODER)
    media_findings = [finding for finding in findings if finding.reason in media_reasons]
    if not media_findings:
        return ''
    return f'\nThese media files could not be used:\n{list_first_rows(media_findings)}\n{remedies(media_findings)}'


def strict_mode_error(finding: Finding) -> SwiftGuardError:
    """Return the error that stops a job with `--strict true` at this row."""
    if finding.reason == NO_VIDEO_DECODER:  # the row is not at fault
        return SwiftGuardError(f'{finding} {remedies([finding])}')
    return SwiftGuardError(f'{finding} Fix or remove that row. To skip such rows instead, remove --strict true.')


@dataclass
class DatasetProblems:
    """The dropped rows, the rows without an answer and the warnings of one dataset, or of all datasets of a job.

    A cache entry stores them, so that a launch that reuses the entry reports the same problems as the first launch.
    """

    dropped: list[Finding] = field(default_factory=list)
    # SFT cannot use these rows. They stay in the dataset, because GRPO and GKD need no answer.
    unanswered: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    strict: bool = False  # whether the first dropped row stops the job
    log_at_once: bool = False  # for a stream, which may never reach its end and so never call `report`

    def drop(self, finding: Finding) -> None:
        """Record a dropped row. Raise instead if the job is strict."""
        if self.strict:
            raise strict_mode_error(finding)
        self.dropped.append(finding)
        if self.log_at_once and len(self.dropped) <= _MAX_ROWS_SHOWN:
            logger.warning(f'Skipping a row that cannot be trained on: {finding}')

    def add_unlisted(self, findings: list[Finding]) -> None:
        """Add each finding to `self.dropped`, unless its row is there already."""
        listed = {finding.key for finding in self.dropped}
        self.dropped += [finding for finding in findings if finding.key not in listed]

    def add_unanswered(self, finding: Finding) -> None:
        """Record a row that is kept although it has no answer."""
        if len(self.unanswered) < _MAX_UNANSWERED_ROWS:
            self.unanswered.append(finding)

    def warn(self, message: str) -> None:
        """Record a warning about the file."""
        if self.log_at_once:
            logger.warning(message)
        else:
            self.warnings.append(message)

    def as_json(self) -> Json:
        """Return the problems as a cache entry stores them. The keys are a released format."""
        return {'dropped': self.dropped, 'doubtful': self.unanswered, 'notes': self.warnings}

    @classmethod
    def from_json(cls, stored: Json) -> 'DatasetProblems':
        """Read what `as_json` has returned."""
        dropped = [Finding(*fields) for fields in stored['dropped']]
        unanswered = [Finding(*fields) for fields in stored['doubtful']]
        return cls(dropped, unanswered, warnings=stored['notes'])

    def report(self, strict: bool) -> None:
        """Log the problems, and add their rows to `current_job_problems()`.

        If `strict` is true and a row was dropped, raise for the first such row instead.
        """
        if strict and self.dropped:  # the rows come from a cache entry that was written without --strict true
            raise strict_mode_error(self.dropped[0])

        for message in self.warnings:
            logger.warning(message)
        if self.unanswered:
            logger.warning(
                'Some rows have no usable answer. They stay in the dataset, because GRPO and GKD need none. '
                'SFT cannot train on them, so for SFT, correct or remove them. '
                f'At most {_MAX_UNANSWERED_ROWS} such rows are counted here:\n{_count_by_reason(self.unanswered)}'
            )
        if self.dropped:
            summary = _count_by_reason(self.dropped) + _media_details(self.dropped)
            logger.warning(f'Dropped {len(self.dropped)} rows:\n{summary}')

        job_problems = _job_problems.get()
        if job_problems is not None:
            job_problems.dropped += self.dropped
            job_problems.unanswered += self.unanswered

    def no_usable_row_error(self, dataset_name: str) -> SwiftGuardError:
        """Return the error for a dataset with no usable row. The error counts all rows that the job has dropped."""
        job_problems = _job_problems.get() or DatasetProblems()
        job_problems.dropped += self.dropped
        reasons = _count_by_reason([*job_problems.dropped, *job_problems.unanswered])
        reasons += _media_details(job_problems.dropped)
        if not reasons:
            return SwiftGuardError(f'{dataset_name} has no usable row: it is empty.')
        return SwiftGuardError(f'{dataset_name} has no usable row:\n{reasons}')


_job_problems: ContextVar[DatasetProblems | None] = ContextVar('job_problems', default=None)


def current_job_problems() -> DatasetProblems | None:
    """Return the problems that are being collected while a job prepares its datasets. Return None at other times."""
    return _job_problems.get()


@contextlib.contextmanager
def collect_problems(output_dir: str | None) -> Iterator[DatasetProblems]:
    """Collect the problems of all datasets that are loaded in the block, and list the dropped rows in `output_dir`.

    Rank 0 writes the list, even if the block fails. If blocks are nested, only the outermost one writes it.
    """
    outer = _job_problems.get()
    if outer is not None:
        yield outer
        return

    job_problems = DatasetProblems()
    token = _job_problems.set(job_problems)
    try:
        yield job_problems
    finally:
        _job_problems.reset(token)
        if output_dir and is_rank_zero():
            _write_dropped_rows(Path(output_dir, file_names.DROPPED_ROWS), job_problems.dropped)


def _write_dropped_rows(path: Path, dropped: list[Finding]) -> None:
    """Write the dropped rows to `path`, replacing an earlier launch's file. If there are none, delete that file."""
    path.unlink(missing_ok=True)
    if not dropped:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open('w', encoding='utf-8', errors='backslashreplace') as file:
        for finding in _in_file_order(dropped):
            file.write(finding.as_line())
    logger.warning(f'The {len(dropped)} dropped rows are listed in {path}.')


class DroppedRowsFile:
    """Appends to the list of dropped rows during training, when many ranks and workers may fetch the same row."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listed: set[RowKey] = set()
        self._bytes_read = 0

    def extend(self, findings: list[Finding]) -> list[Finding]:
        """Append the findings about rows that are not listed yet, and return those. A failed write only warns."""
        added = []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open('a+b') as file:
                _wait_for_lock(file)
                self._read_new_lines(file)
                for finding in findings:
                    if finding.key not in self._listed:
                        self._listed.add(finding.key)
                        added.append(finding)
                text = ''.join(finding.as_line() for finding in added)
                file.write(text.encode(errors='backslashreplace'))
        except OSError as error:
            warn_once(
                f'Cannot write to {self._path}: {error}. Training continues, but that file will not list all rows '
                'that failed to encode. Check that its folder is writable and has free space.'
            )
            return findings
        return added

    def _read_new_lines(self, file: IO[bytes]) -> None:
        """Add to `self._listed` the rows that any process has appended to the file since the last call."""
        file.seek(self._bytes_read)
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that is still being written
                row = json.loads(line)
                self._listed.add((row['file'], row['line'], row['row']))
        self._bytes_read = file.tell()


def _wait_for_lock(file: IO[bytes]) -> None:
    """Lock the file until it is closed. Give up after a short wait, or at once if the file system has no locks."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while try_lock(file.fileno()) is False and time.monotonic() < deadline:
        time.sleep(0.01)
