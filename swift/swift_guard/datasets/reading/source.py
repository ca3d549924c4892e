"""One local file as a stream of rows, with a note of each row that is of no use."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from swift_guard.common.origins import PLACE, ROW_BITS
from swift_guard.datasets.findings import Finding, Findings, Unusable
from swift_guard.datasets.reading import csv_records, json_records, layouts, text, turns
from swift_guard.datasets.reading.columns import Columns, folded
from swift_guard.datasets.reading.guesses import Ambiguous, columns_flag
from swift_guard.datasets.reading.plain import PlainRows
from swift_guard.datasets.reading.rows import REJECTED, Standardiser
from swift_guard.datasets.reading.text import Malformed, Record
from swift_guard.upstream import Row

MAX_COMPLAINTS = 20
JSON, TABLE, TEXT = 'json', 'table', 'text'
_KINDS = {
    **dict.fromkeys(('.json', '.jsonl', '.ndjson', '.jsonlines', '.jl'), JSON),
    **dict.fromkeys(('.csv', '.tsv', '.tab'), TABLE),
    **dict.fromkeys(('.txt', '.text'), TEXT),
}
_READ_BY_UPSTREAM = ('.json', '.jsonl', '.csv')


def kind_of(path: Path) -> str | None:
    """None for what is left to upstream, such as Parquet."""
    if kind := _KINDS.get(text.extension(path)):
        return kind
    with text.binary(path) as stream:
        return JSON if stream.read(4096).lstrip(b'\xef\xbb\xbf\xff\xfe\0 \t\r\n')[:1] in (b'{', b'[') else None


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _has_half_a_character(row: Row) -> bool:
    """JSON can spell half of a surrogate pair, which neither Arrow nor a tokenizer takes."""
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


@dataclass
class Source:
    path: Path
    kind: str
    standard: bool  # false: the records as they are, for a user's own preprocessor
    given_columns: dict[str, str] = field(default_factory=dict)
    keep: frozenset[str] | None = None  # the columns to keep, if not all
    sniff_bytes: float = float('inf')

    @cached_property
    def _encoding(self) -> tuple[str, str | None]:
        return text.encoding_of(self.path, self.sniff_bytes)

    @cached_property
    def _finds_dialogues(self) -> bool:
        """Whether objects with a role are messages. The user's preprocessor or --columns can say otherwise."""
        return self.standard and 'content' not in map(folded, self.given_columns)

    def _report_lone_messages(self, line: int, findings: Findings) -> None:
        """Warn of a file with one message per row, which upstream trains as plain text. Refuse it if upstream would."""
        problem = (
            'Each row is a single message, so questions would be trained like answers. Put each dialogue into one row '
            f'under "messages". To train on every message as plain text, pass {columns_flag("content", "response")}.'
        )
        if self.path.suffix not in _READ_BY_UPSTREAM or self._encoding[0] not in ('utf-8', 'utf-8-sig'):
            raise Malformed(self.path, line, problem)
        findings.note(f'{self.path}, line {line}: {problem}')

    def _structured_records(self, columns: Columns, findings: Findings) -> Iterator[Record]:
        def is_known(key: str) -> bool:
            return columns.is_known(key) or key in layouts.KEYS

        encoding = self._encoding[0]
        if self.kind == JSON:
            records = json_records.records(self.path, encoding, is_known, as_dialogues=self._finds_dialogues)
        else:
            records = csv_records.records(self.path, encoding, is_known)
        watching = self._finds_dialogues
        for record in records:
            fields = record.fields
            has_content = watching and ('content' in fields or 'Content' in fields)
            if has_content and json_records.is_a_lone_message(fields, is_known) and turns.speaker(fields) == 'user':
                self._report_lone_messages(record.line, findings)
                watching = False
            yield record

    def _records(self, columns: Columns, findings: Findings) -> Iterator[Record]:
        encoding, doubt = self._encoding
        if doubt:
            findings.note(doubt)
        if self.kind != TEXT:
            yield from self._structured_records(columns, findings)
            return
        for number, line in enumerate(text.lines(self.path, encoding), 1):
            if number == 1 and _is_json_object(line):
                findings.note(f'{self.path} is read as plain text, but looks like JSON. If it is, rename it to .jsonl.')
            yield Record(number, {'text': line.rstrip('\r\n')})

    def rows(self, findings: Findings) -> Iterator[Row]:
        columns = Columns(self.given_columns)
        ignored: set[str] = set()
        left_out: set[str] = set()

        def complain(what: str) -> None:
            if what not in left_out and len(left_out) < MAX_COMPLAINTS:
                left_out.add(what)
                findings.note(f'{self.path}, from line {line}: {what[:200]} is left out of training.')

        plain, standardise = PlainRows(columns), Standardiser(columns, complain)
        for number, (line, fields, spells_surrogates) in enumerate(self._records(columns, findings), 1):
            try:
                if spells_surrogates and _has_half_a_character(fields):
                    raise Unusable('It holds half of a character (a lone \\ud800 to \\udfff)')
                row, doubt = plain(fields) if self.standard else fields, ''
                if row is None:
                    row, doubt = standardise(fields)
            except Ambiguous as error:
                raise Malformed(self.path, line, str(error)) from None
            except Exception as error:
                findings.drop(Finding.of(error, str(self.path), line, number))
                continue
            if doubt:
                findings.doubt(Finding(str(self.path), line, number, doubt))
            if self.keep is not None and not self.keep.issuperset(row):
                paired = ('prompt', 'chosen', 'rejected') if row.keys() & REJECTED else ()
                unused = (key for key in row.keys() - self.keep if row[key] not in (None, '') and key not in paired)
                ignored.update(unused if len(ignored) < 50 else ())
                row = {key: value for key, value in row.items() if key in self.keep}
            if self.standard:
                row[PLACE] = line << ROW_BITS | number
            yield row
        try:
            standardise.implicit_prompts.require_a_consistent_file()
        except Ambiguous as error:
            raise Malformed(self.path, None, str(error)) from None
        if names := ', '.join(sorted(ignored)):
            findings.note(f'{self.path}: these columns are not trained on: {names}. See --columns.')
