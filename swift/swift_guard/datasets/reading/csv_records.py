"""Parse a CSV or TSV file into records. The separator and the header are detected, and every cell stays a string."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from swift_guard.datasets.reading import text_files
from swift_guard.datasets.reading.text_files import MalformedFile, Record

SEPARATORS = ',\t;|'
MAX_TITLE_LINES = 20  # a spreadsheet's export may have title lines, of one cell each, above the header


class _HeaderScore(NamedTuple):
    """How much a row looks like the header. Scores compare field by field, and the higher one is better."""

    known_names: int
    filled_cells: int


class _Header(NamedTuple):
    """The best candidate for the header, if the file is split at one separator."""

    separator: str
    score: _HeaderScore
    rows_before: int


def records(path: Path, encoding: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """Yield the file's rows as dicts. In a row that is shorter than the header, the missing cells are None.

    `is_known` tells whether a text is the name of a column that has a meaning.
    """
    lines = text_files.read_lines(path, encoding)
    first_lines = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    header = _choose_header(path, first_lines, is_known)
    csv.field_size_limit(text_files.MAX_ROW_CHARACTERS)

    skip_spaces = _has_space_after_separators(first_lines, header)
    rows = _parse_rows(path, itertools.chain(first_lines, lines), header.separator, skip_spaces)
    rows = itertools.islice(rows, header.rows_before, None)
    header_row = next(rows, Record(line=1, fields=[]))
    names = _column_names(path, header_row, is_known)

    for line, cells, _ in rows:
        if _has_text(cells[len(names) :]):
            raise MalformedFile(
                path,
                line,
                f'The row has {len(cells)} cells, but the header has {len(names)}. '
                f'Put quotes around each cell that contains {header.separator!r}.',
            )
        if _has_text(cells) and not _repeats_header(cells, header_row.fields):
            yield Record(line, dict(itertools.zip_longest(names, cells[: len(names)])))


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _repeats_header(cells: list[str], header_cells: list[str]) -> bool:
    """Tell whether a row is the header again, as in files that were concatenated. A single cell is always data."""
    if len(cells) <= 1:
        return False
    return [cells[0].lstrip('\ufeff'), *cells[1:]] == header_cells


def _choose_header(path: Path, first_lines: list[str], is_known: Callable[[str], bool]) -> _Header:
    """Try each separator, and return the best header that any of them gives."""
    # The first of several equal candidates wins. That decides the separator of a file with a single column.
    separators = SEPARATORS
    if text_files.extension(path) in ('.tsv', '.tab'):
        separators = '\t' + SEPARATORS
    candidates = [_find_header(first_lines, separator, is_known) for separator in separators]
    return max(candidates, key=lambda header: header.score)


def _find_header(first_lines: list[str], separator: str, is_known: Callable[[str], bool]) -> _Header:
    """Return the row that looks most like a header under this separator.

    Only empty rows and titles, which are rows with one filled cell, may come before the header.
    """
    best = _Header(separator, _HeaderScore(0, 0), rows_before=0)
    has_title = False
    try:
        for index, cells in enumerate(csv.reader(first_lines, delimiter=separator, skipinitialspace=True)):
            filled = [cell for cell in cells if cell.strip()]
            known = [cell for cell in filled if is_known(cell)]
            score = _HeaderScore(len(known), len(filled))

            # In a table of one column, a cell that reads "text" or "answer" is data, unless it comes first.
            is_data = has_title and len(filled) == 1
            if score > best.score and not is_data:
                best = _Header(separator, score, rows_before=index)

            # Upstream reads a first line of one known name as the header, whatever the cells below it contain.
            is_the_only_column = not has_title and len(cells) == 1 and len(known) == 1 and separator != ','
            if len(filled) > 1 or is_the_only_column:
                break
            if filled:
                has_title = True
    except csv.Error:
        pass  # the lines cannot be split further at this separator
    return best


def _has_space_after_separators(first_lines: list[str], header: _Header) -> bool:
    """Tell whether the header is written as "a, b, c". The space is then no part of the cells in other rows either."""
    rows = csv.reader(first_lines, delimiter=header.separator)
    cells = next(itertools.islice(rows, header.rows_before, None), [])
    return len(cells) > 1 and all(cell.startswith(' ') for cell in cells[1:])


def _parse_rows(path: Path, lines: Iterable[str], separator: str, skip_spaces: bool) -> Iterator[Record]:
    """Yield each row's list of cells, with the line on which the row begins. A quoted cell may span several lines."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True)
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if 'field limit' in str(error):
            raise text_files.row_too_large_error(path, line) from None
        raise MalformedFile(
            path,
            line,
            f'Invalid quoting ({error}). A cell that begins with a quote must end with one, '
            'and each quote inside the cell must be doubled.',
        ) from None


def _column_names(path: Path, header_row: Record, is_known: Callable[[str], bool]) -> list[str]:
    """Return the names of the columns. Raise if a name that `is_known` accepts occurs twice.

    Other empty or repeated names are numbered as in pandas, with which unpatched ms-swift reads the file.
    """
    cells = header_row.fields
    names: list[str] = []
    for index, cell in enumerate(cells):
        if is_known(cell) and any(cell.strip().lower() == name.strip().lower() for name in names):
            raise MalformedFile(path, header_row.line, f'Two columns are named {cell.strip()!r}. Rename or remove one.')
        if cell in names:
            names.append(f'{cell}.{cells[:index].count(cell)}')
        elif cell:
            names.append(cell)
        else:
            names.append(f'Unnamed: {index}')
    return names
