"""Read the first rows of a dataset file as they are written, in bounded time and with only the standard library.

The reader in reading/ is not used, because it needs ms-swift, and may read an entire file to find its first row.
"""

import codecs
import csv
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from swift_guard import files
from swift_guard.upstream import Row

SAMPLE_BYTES = 256 << 10  # 256 KiB
MAX_ROWS = 1000  # which keeps a file of short rows at a few milliseconds
SUFFIXES = ('.jsonl', '.json', '.csv', '.txt')  # Unpatched ms-swift stops on any other text file.

_BETWEEN_ROWS = re.compile(r'[\s\[,]*')  # in JSONL, and in an array of rows
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass
class FileSample:
    rows: list[Row] = field(default_factory=list)
    is_utf8: bool = True
    has_extra_cell: bool = False  # whether a table's first row has more cells than its header


def read(path: Path) -> FileSample:
    """Return the complete rows at the start of the file. The sample ends at the first row that cannot be parsed."""
    content = files.sample(path, [0], SAMPLE_BYTES)
    try:
        # An incremental decoder accepts a last character that the end of the sample cuts in two.
        text = codecs.getincrementaldecoder('utf-8-sig')().decode(content)
    except UnicodeDecodeError:
        return FileSample(is_utf8=False)

    if path.suffix == '.txt':
        return FileSample()
    if path.suffix == '.csv':
        return _read_table(text, is_cut=len(content) == SAMPLE_BYTES)
    return FileSample(_read_json_rows(text))


def _read_json_rows(text: str) -> list[Row]:
    rows: list[Row] = []
    position = 0
    while len(rows) < MAX_ROWS:
        gap = _BETWEEN_ROWS.match(text, position)
        assert gap  # the pattern also matches an empty text
        try:
            row, position = _decode(text, gap.end())
        except (ValueError, RecursionError):
            break
        if not isinstance(row, dict):
            break
        rows.append(row)
    return rows


def _read_table(text: str, is_cut: bool) -> FileSample:
    lines = []
    try:
        for cells in csv.reader(io.StringIO(text, newline='')):
            if cells:
                lines.append(cells)
    except csv.Error:  # a cell is too long for the `csv` module
        is_cut = False
    if is_cut:
        lines = lines[:-1]
    if len(lines) < 2:
        return FileSample()

    header = lines[0]
    rows = [dict(zip(header, cells, strict=False)) for cells in lines[1 : MAX_ROWS + 1]]
    return FileSample(rows, has_extra_cell=len(header) > 1 and len(lines[1]) > len(header))
