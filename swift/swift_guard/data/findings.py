"""Rows that cannot train, by file, line and reason."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.upstream import Json

FILE_NAME = 'swift_guard_dropped_rows.jsonl'
FORMAT_VERSION = 1
_NAMED_ROWS, _NAMED_REASONS, _DETAIL_CHARACTERS = 5, 10, 200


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
            return cls(file, line, row, 'It is longer than --max_length', message)
        if isinstance(error, Unusable):
            return cls(file, line, row, message)
        return cls(file, line, row, 'ms-swift refuses it', f'{type(error).__name__}: {message}')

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


def _refusal(finding: Finding) -> SwiftGuardError:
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
            raise _refusal(finding)
        self.dropped.append(finding)
        if self.aloud and len(self.dropped) <= _NAMED_REASONS:
            logger.warning(f'Skipping {finding}')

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
            raise _refusal(self.dropped[0])
        for note in self.notes:
            logger.warning(note)
        if self.doubtful:
            logger.warning(f'Rows without an answer, which SFT cannot train on (up to 1000):\n{summary(self.doubtful)}')
        if self.dropped:
            logger.warning(f'Dropped {len(self.dropped)} rows:\n{summary(self.dropped)}')
        if job := _of_the_job.get():
            job.dropped += self.dropped
            job.doubtful += self.doubtful

    def nothing_left(self, name: str) -> SwiftGuardError:
        job = _of_the_job.get() or Findings()
        job.dropped += self.dropped
        why = summary([*job.dropped, *job.doubtful])
        return SwiftGuardError(f'{name} has no usable row' + (f':\n{why}' if why else ': it is empty.'))


_of_the_job: ContextVar[Findings | None] = ContextVar('findings', default=None)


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
                print(json.dumps({'format_version': FORMAT_VERSION, **row._asdict()}, ensure_ascii=False), file=file)
        logger.warning(f'The {len(dropped)} dropped rows are listed in {path}.')
