"""Rows that cannot train, by file, line and reason."""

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

FILE_NAME = file_names.DROPPED_ROWS
FORMAT_VERSION = 1
_NAMED_ROWS, _NAMED_REASONS, _DETAIL_CHARACTERS = 5, 10, 200
_ITEMISED_ROWS = 10
_LOCK_SECONDS = 2  # after this wait a row is appended without the lock, and may be listed twice

TOO_LONG = 'It is longer than --max_length'
REFUSED = 'ms-swift refuses it'
MISSING_MEDIA = 'A media file is missing'
UNREADABLE_MEDIA = 'A media file cannot be read'

Key = tuple[str, int | None, int]  # a row's file, line and number


class Unusable(Exception):
    """Why a row cannot train, in a sentence that is the same for every such row."""


class Finding(NamedTuple):
    file: str
    line: int | None  # unknown in what upstream has read
    row: int
    reason: str
    detail: str = ''

    @classmethod
    def of(cls, error: Exception, file: str, line: int | None, row: int) -> 'Finding':
        """Upstream's errors quote the row, so they cannot be counted by their text."""
        message = str(error)[:_DETAIL_CHARACTERS].encode(errors='backslashreplace').decode()
        if type(error).__name__ == 'MaxLengthError':
            return cls(file, line, row, TOO_LONG, message)
        if isinstance(error, Unusable):
            return cls(file, line, row, message)
        return cls(file, line, row, REFUSED, f'{type(error).__name__}: {message}')

    @property
    def key(self) -> Key:
        return self.file, self.line, self.row

    def as_line(self) -> str:
        """Return the finding as a line of the list of dropped rows."""
        return json.dumps({'format_version': FORMAT_VERSION, **self._asdict()}, ensure_ascii=False) + '\n'

    @property
    def place(self) -> str:
        if self.line is None:
            return f'row {self.row} after shuffling'
        return f'line {self.line}' + (f' (row {self.row})' if self.row > self.line else '')

    def __str__(self) -> str:
        return f'{self.file}, {self.place}: {self.reason}' + (f' ({self.detail!r})' if self.detail else '') + '.'


def summary(findings: list[Finding]) -> str:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda each: (each.file, each.row)):
        groups[finding.file, finding.reason].append(finding)
    lines = []
    for (file, reason), group in sorted(groups.items(), key=lambda item: -len(item[1]))[:_NAMED_REASONS]:
        places = ', '.join(finding.place for finding in group[:_NAMED_ROWS]) + (', ...' if group[_NAMED_ROWS:] else '')
        example = f' The first: {group[0].detail!r}' if group[0].detail else ''
        lines.append(f'  {len(group)} in {file}: {reason} ({places}).{example}')
    return '\n'.join(lines)


def itemised(findings: list[Finding]) -> str:
    """Return a line for each of the first findings, with its own detail, such as the path of a missing file."""
    ordered = sorted(findings, key=lambda each: (each.file, each.row))
    lines = [f'  {printable(str(finding))}' for finding in ordered[:_ITEMISED_ROWS]]
    if len(ordered) > _ITEMISED_ROWS:
        lines.append(f'  And {len(ordered) - _ITEMISED_ROWS} more.')
    return '\n'.join(lines)


def remedies(findings: list[Finding]) -> str:
    """Say what to do about rows that failed to encode."""
    reasons = {finding.reason for finding in findings}
    advice = []
    if MISSING_MEDIA in reasons:
        root = os.environ.get('ROOT_IMAGE_DIR')
        also = f', and then in ROOT_IMAGE_DIR ({root})' if root else ''
        advice.append(
            f'Relative paths are looked for in the working folder, {os.getcwd()}{also}. '
            'Correct the paths, or set ROOT_IMAGE_DIR to the folder that they start from.'
        )
    if UNREADABLE_MEDIA in reasons:
        advice.append('Replace the damaged media files, or check that this user may read them.')
    if TOO_LONG in reasons:
        advice.append('Raise --max_length, or cut long rows with --truncation_strategy.')
    return ' '.join(advice) or 'Fix or remove these rows.'


def _about_media(findings: list[Finding]) -> str:
    """Return further lines for a summary, which name each row's media files. Empty if no media file is at fault."""
    of_media = [finding for finding in findings if finding.reason in (MISSING_MEDIA, UNREADABLE_MEDIA)]
    if not of_media:
        return ''
    return f'\nThe media files:\n{itemised(of_media)}\n{remedies(of_media)}'


def refusal(finding: Finding) -> SwiftGuardError:
    return SwiftGuardError(f'{finding} Fix or remove that row, or leave --strict true out to skip such rows.')


@dataclass
class Findings:
    dropped: list[Finding] = field(default_factory=list)
    doubtful: list[Finding] = field(default_factory=list)  # of no use for SFT, but other commands need no answer
    notes: list[str] = field(default_factory=list)
    strict: bool = False
    aloud: bool = False  # for a stream, which may never reach its end

    def drop(self, finding: Finding) -> None:
        if self.strict:
            raise refusal(finding)
        self.dropped.append(finding)
        if self.aloud and len(self.dropped) <= _NAMED_REASONS:
            logger.warning(f'Skipping {finding}')

    def add_unlisted(self, findings: list[Finding]) -> None:
        """Add the findings about rows that are not among the dropped ones yet."""
        listed = {finding.key for finding in self.dropped}
        self.dropped += [finding for finding in findings if finding.key not in listed]

    def doubt(self, finding: Finding) -> None:
        if len(self.doubtful) < 1000:
            self.doubtful.append(finding)

    def note(self, text: str) -> None:
        (logger.warning if self.aloud else self.notes.append)(text)

    def as_json(self) -> Json:
        return {'dropped': self.dropped, 'doubtful': self.doubtful, 'notes': self.notes}

    @classmethod
    def from_json(cls, saved: Json) -> 'Findings':
        dropped, doubtful = ([Finding(*each) for each in saved[name]] for name in ('dropped', 'doubtful'))
        return cls(dropped, doubtful, saved['notes'])

    def announce(self, strict: bool) -> None:
        if strict and self.dropped:
            raise refusal(self.dropped[0])
        for note in self.notes:
            logger.warning(note)
        if self.doubtful:
            logger.warning(f'Rows without an answer, which SFT cannot train on (up to 1000):\n{summary(self.doubtful)}')
        if self.dropped:
            logger.warning(f'Dropped {len(self.dropped)} rows:\n{summary(self.dropped)}{_about_media(self.dropped)}')
        if job := _of_the_job.get():
            job.dropped += self.dropped
            job.doubtful += self.doubtful

    def nothing_left(self, name: str) -> SwiftGuardError:
        job = _of_the_job.get() or Findings()
        job.dropped += self.dropped
        why = summary([*job.dropped, *job.doubtful]) + _about_media(job.dropped)
        return SwiftGuardError(f'{name} has no usable row' + (f':\n{why}' if why else ': it is empty.'))


_of_the_job: ContextVar[Findings | None] = ContextVar('findings', default=None)


def of_the_job() -> Findings | None:
    """Return what `listed_in` is collecting, or None outside its block."""
    return _of_the_job.get()


@contextlib.contextmanager
def listed_in(output_dir: str | None) -> Iterator[Findings]:
    """Collects what is announced in the block. Rank 0 writes the list, even if the block fails."""
    if outer := _of_the_job.get():
        yield outer
        return
    token = _of_the_job.set(job := Findings())
    try:
        yield job
    finally:
        _of_the_job.reset(token)
        if output_dir and is_rank_zero():
            _write(Path(output_dir, FILE_NAME), job.dropped)


def _write(path: Path, dropped: list[Finding]) -> None:
    path.unlink(missing_ok=True)
    if dropped:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open('w', encoding='utf-8', errors='backslashreplace') as file:
            for row in sorted(dropped, key=lambda each: (each.file, each.row)):
                file.write(row.as_line())
        logger.warning(f'The {len(dropped)} dropped rows are listed in {path}.')


class GrowingList:
    """The list of dropped rows during training, when every rank and data loader worker may meet the same row."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listed: set[Key] = set()
        self._bytes_read = 0

    def _catch_up(self, file: IO[bytes]) -> None:
        """Read the lines that were added since the last call."""
        file.seek(self._bytes_read)
        for line in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that is still being written
                row = json.loads(line)
                self._listed.add((row['file'], row['line'], row['row']))
        self._bytes_read = file.tell()

    def extend(self, findings: list[Finding]) -> list[Finding]:
        """Append the findings about rows that are not listed yet, and return those. A failed write only warns."""
        added = []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open('a+b') as file:
                deadline = time.monotonic() + _LOCK_SECONDS
                while try_lock(file.fileno()) is False and time.monotonic() < deadline:
                    time.sleep(0.01)
                self._catch_up(file)
                for finding in findings:
                    if finding.key not in self._listed:
                        self._listed.add(finding.key)
                        added.append(finding)
                file.write(''.join(finding.as_line() for finding in added).encode(errors='backslashreplace'))
        except OSError as error:
            warn_once(f'Rows that failed to encode cannot be listed in {self._path}: {error}. Training goes on.')
            return findings
        return added
