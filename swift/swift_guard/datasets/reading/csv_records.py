"""The rows of a table saved as text. Every cell is a string."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from swift_guard.datasets.reading import text
from swift_guard.datasets.reading.text import Malformed, Record

SEPARATORS = ',\t;|'
MAX_TITLE_LINES = 20


def _header(lines: list[str], separator: str, is_known: Callable[[str], bool]) -> tuple[tuple[int, int], int]:
    """How well this separator's header fits, and how many rows come before it. A title has one cell at most."""
    best, rows = ((0, 0), 0), csv.reader(lines, delimiter=separator, skipinitialspace=True)
    has_title = False
    try:
        for index, cells in enumerate(rows):
            filled = [cell for cell in cells if cell.strip()]
            fit = (sum(map(is_known, filled)), len(filled))
            # In a table of one column, a cell that reads "text" or "answer" is data, unless it comes first.
            if fit > best[0] and not (has_title and len(filled) == 1):
                best = fit, index
            # Upstream reads a first line of one known name as the header, whatever the cells below it contain.
            is_the_only_column = not has_title and len(cells) == 1 and fit == (1, 1) and separator != ','
            if len(filled) > 1 or is_the_only_column:
                break
            has_title = has_title or bool(filled)
    except csv.Error:
        pass
    return best


def _names(path: Path, line: int, cells: list[str], is_known: Callable[[str], bool]) -> list[str]:
    """Empty and repeated names are numbered as pandas does, which is what stock reads with."""
    names: list[str] = []
    for index, cell in enumerate(cells):
        if is_known(cell) and cell.strip().lower() in (name.strip().lower() for name in names):
            raise Malformed(path, line, f'Two columns are named {cell.strip()!r}. Rename or remove one.')
        names.append(f'{cell}.{cells[:index].count(cell)}' if cell in names else cell or f'Unnamed: {index}')
    return names


def _rows(path: Path, lines: Iterable[str], separator: str, spaced: bool) -> Iterator[Record]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if 'field limit' in str(error):
            raise text.too_large(path, line) from None
        rule = 'A cell that begins with a quote must end with one, and double those inside.'
        raise Malformed(path, line, f'Invalid quoting ({error}). {rule}') from None


def records(path: Path, encoding: str, is_known: Callable[[str], bool]) -> Iterator[Record]:
    """A cell that its row is too short to have is None."""
    lines = text.lines(path, encoding)
    head = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    # The first of equals wins, which matters for a single column.
    candidates = '\t' + SEPARATORS if text.extension(path) in ('.tsv', '.tab') else SEPARATORS
    headers = {separator: _header(head, separator, is_known) for separator in candidates}
    separator = max(headers, key=lambda each: headers[each][0])
    title = headers[separator][1]
    csv.field_size_limit(text.MAX_ROW_CHARACTERS)
    titles = next(itertools.islice(csv.reader(head, delimiter=separator), title, None), [])
    spaced = len(titles) > 1 and all(cell.startswith(' ') for cell in titles[1:])  # then so are the rows' cells
    rows = itertools.islice(_rows(path, itertools.chain(head, lines), separator, spaced), title, None)
    line, header, _ = next(rows, Record(1, []))
    names = _names(path, line, header, is_known)
    for line, cells, _ in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            counts = f'The row has {len(cells)} cells and the header {len(names)}.'
            raise Malformed(path, line, f'{counts} Quote cells that hold {separator!r}.')
        is_header_again = [cells[0].lstrip('\ufeff'), *cells[1:]] == header if len(cells) > 1 else False
        if any(cell.strip() for cell in cells) and not is_header_again:
            yield Record(line, dict(itertools.zip_longest(names, cells[: len(names)])))
