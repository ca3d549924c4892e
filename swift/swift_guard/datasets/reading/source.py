"""Read one local file as a sequence of rows, and record each row that cannot be used.

`SourceFile.rows` joins the reader's steps: it decodes the text, parses the records and standardises each record.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from swift_guard.common.origins import PLACE, encode_place
from swift_guard.datasets.findings import DatasetProblems, Finding, UnusableRow
from swift_guard.datasets.reading import csv_records, json_records, message_formats, row_formats, text_files
from swift_guard.datasets.reading.ambiguity import AmbiguousFile, columns_flag
from swift_guard.datasets.reading.columns import Columns, normalise_name
from swift_guard.datasets.reading.fast_path import FastPath
from swift_guard.datasets.reading.standardiser import REJECTED_COLUMNS, Standardiser
from swift_guard.datasets.reading.text_files import DetectedEncoding, MalformedFile, Record
from swift_guard.upstream import Row

# The file formats that the reader parses.
JSON = 'json'
TABLE = 'table'
TEXT = 'text'

_FORMAT_OF_EXTENSION = {
    '.json': JSON,
    '.jsonl': JSON,
    '.ndjson': JSON,
    '.jsonlines': JSON,
    '.jl': JSON,
    '.csv': TABLE,
    '.tsv': TABLE,
    '.tab': TABLE,
    '.txt': TEXT,
    '.text': TEXT,
}
_EXTENSIONS_THAT_UPSTREAM_READS = ('.json', '.jsonl', '.csv')
# What may precede the first bracket of a JSON file: a byte order mark, the zero bytes of UTF-16, and whitespace.
_BYTES_BEFORE_JSON = b'\xef\xbb\xbf\xff\xfe\0 \t\r\n'

# Limits for one file, which keep the log short.
_MAX_LEFT_OUT_WARNINGS = 20
_MAX_IGNORED_COLUMNS = 50


def detect_format(path: Path) -> str | None:
    """Return JSON, TABLE or TEXT, or None for a file that is left to upstream, such as Parquet."""
    file_format = _FORMAT_OF_EXTENSION.get(text_files.extension(path))
    if file_format:
        return file_format
    with text_files.open_binary(path) as stream:
        start = stream.read(4096).lstrip(_BYTES_BEFORE_JSON)
    if start.startswith((b'{', b'[')):
        return JSON
    return None


@dataclass
class SourceFile:
    """A local dataset file, and the options that it is read with."""

    path: Path
    file_format: str
    standardise: bool  # if false, the rows are the records as they are, for the user's own preprocessor
    column_mapping: dict[str, str] = field(default_factory=dict)  # from --columns
    columns_to_keep: frozenset[str] | None = None  # None keeps all columns
    detection_bytes: float = math.inf  # the most that is read to detect the encoding

    def rows(self, problems: DatasetProblems) -> Iterator[Row]:
        """Yield the usable rows, and add the others to `problems`. Raise if the file is malformed or ambiguous."""
        columns = Columns(self.column_mapping)
        left_out = _LeftOutWarnings(self.path, problems)
        fast_path = FastPath(columns)
        standardiser = Standardiser(columns, left_out.report)
        ignored_columns: set[str] = set()

        for row_number, (line, fields, has_surrogate_escape) in enumerate(self._records(columns, problems), start=1):
            no_answer_reason = ''
            try:
                if has_surrogate_escape and _has_lone_surrogate(fields):
                    raise UnusableRow('It holds half of a character (a lone \\ud800 to \\udfff)')
                row = fast_path.standardise(fields) if self.standardise else fields
                if row is None:
                    left_out.current_line = line
                    row, no_answer_reason = standardiser.standardise(fields)
            except AmbiguousFile as error:
                raise MalformedFile(self.path, line, str(error)) from None
            except Exception as error:
                problems.drop(Finding.from_error(error, str(self.path), line, row_number))
                continue

            if no_answer_reason:
                problems.add_unanswered(Finding(str(self.path), line, row_number, no_answer_reason))
            if self.columns_to_keep is not None and not self.columns_to_keep.issuperset(row):
                row = _remove_other_columns(row, self.columns_to_keep, ignored_columns)
            if self.standardise:
                row[PLACE] = encode_place(line, row_number)
            yield row

        try:
            standardiser.implicit_prompts.require_a_consistent_file()
        except AmbiguousFile as error:
            raise MalformedFile(self.path, None, str(error)) from None
        ignored_names = ', '.join(sorted(ignored_columns))
        if ignored_names:
            problems.warn(
                f'{self.path}: these columns are not trained on: {ignored_names}. '
                'To train on one, rename it with --columns to a standard name, such as "query" or "response".'
            )

    @cached_property
    def _encoding(self) -> DetectedEncoding:
        return text_files.detect_encoding(self.path, self.detection_bytes)

    @cached_property
    def _recognises_messages(self) -> bool:
        """Tell whether objects with a role are messages. The user's preprocessor or --columns can say otherwise."""
        return self.standardise and 'content' not in map(normalise_name, self.column_mapping)

    def _records(self, columns: Columns, problems: DatasetProblems) -> Iterator[Record]:
        """Return an iterator over the file's records."""
        if self._encoding.warning:
            problems.warn(self._encoding.warning)
        if self.file_format == TEXT:
            return self._text_records(problems)
        return self._structured_records(columns, problems)

    def _text_records(self, problems: DatasetProblems) -> Iterator[Record]:
        """Yield each line of a plain text file as a record."""
        for line_number, line in enumerate(text_files.read_lines(self.path, self._encoding.name), start=1):
            if line_number == 1 and _is_json_object(line):
                problems.warn(f'{self.path} is read as plain text, but looks like JSON. If it is, rename it to .jsonl.')
            yield Record(line_number, {'text': line.rstrip('\r\n')})

    def _structured_records(self, columns: Columns, problems: DatasetProblems) -> Iterator[Record]:
        """Yield the records of a JSON or CSV file, and report the first one that is only a user's message."""

        def is_known(key: str) -> bool:
            return columns.is_known(key) or key in row_formats.SPECIAL_KEYS

        encoding = self._encoding.name
        if self.file_format == JSON:
            records = json_records.records(self.path, encoding, is_known, as_dialogues=self._recognises_messages)
        else:
            records = csv_records.records(self.path, encoding, is_known)

        looks_for_single_messages = self._recognises_messages
        for record in records:
            fields = record.fields
            is_user_message = (
                looks_for_single_messages
                and ('content' in fields or 'Content' in fields)  # a cheap test that rules out almost every record
                and json_records.is_single_message(fields, is_known)
                and message_formats.role_of(fields) == 'user'
            )
            if is_user_message:
                self._report_single_messages(record.line, problems)
                looks_for_single_messages = False
            yield record

    def _report_single_messages(self, line: int, problems: DatasetProblems) -> None:
        """Warn that the file has one message per row, which upstream trains on as plain text.

        Raise instead if unpatched ms-swift cannot read the file, because of its extension or its encoding.
        """
        problem = (
            'Each row is a single message, so questions would be trained like answers. Put each dialogue into one row '
            'under "messages". If you do want to train on every message as plain text, confirm that with '
            f'{columns_flag("content", "response")}.'
        )
        is_utf8 = self._encoding.name in ('utf-8', 'utf-8-sig')
        if self.path.suffix not in _EXTENSIONS_THAT_UPSTREAM_READS or not is_utf8:
            raise MalformedFile(self.path, line, problem)
        problems.warn(f'{self.path}, line {line}: {problem} The job continues, and reads such rows as plain text.')


class _LeftOutWarnings:
    """Warns once about each kind of thing in a file's messages that is left out of training."""

    def __init__(self, path: Path, problems: DatasetProblems) -> None:
        self._path = path
        self._problems = problems
        self._reported: set[str] = set()
        self.current_line = 0  # of the record that is being standardised

    def report(self, what: str) -> None:
        if what in self._reported or len(self._reported) >= _MAX_LEFT_OUT_WARNINGS:
            return
        self._reported.add(what)
        self._problems.warn(
            f'{self._path}, first on line {self.current_line}: {what[:200]} is ignored in training. '
            'This does not drop the row.'
        )


def _remove_other_columns(row: Row, columns_to_keep: frozenset[str], ignored_columns: set[str]) -> Row:
    """Return the row with only `columns_to_keep`. Add each removed column that had a value to `ignored_columns`."""
    if len(ignored_columns) < _MAX_IGNORED_COLUMNS:
        is_pair = not REJECTED_COLUMNS.isdisjoint(row)
        for key in row.keys() - columns_to_keep:
            is_in_the_pair = is_pair and key in ('prompt', 'chosen', 'rejected')  # trained on, under other names
            if row[key] not in (None, '') and not is_in_the_pair:
                ignored_columns.add(key)
    return {key: value for key, value in row.items() if key in columns_to_keep}


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _has_lone_surrogate(fields: Row) -> bool:
    """Tell whether a record holds half of a surrogate pair. JSON can write one, but Arrow and tokenizers refuse it."""
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False
