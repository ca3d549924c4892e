"""Trace a sample of a prepared dataset back to the file and the line that it came from."""

from swift_guard.upstream import Dataset, Json, Row, datasets

# The column in which the dataset reader stores a row's position in its file. The position is one integer: the line
# number in the high bits, and the row number in the low `_ROW_BITS` bits. Both count from 1. The row number matters
# where one line holds many rows, as in a JSON array.
PLACE = '_swift_guard_place'
_ROW_BITS = 32


def encode_place(line: int, row_number: int) -> int:
    """Pack a row's line number and row number into the one integer that the dataset column `PLACE` stores."""
    return line << _ROW_BITS | row_number


def decode_place(place: int) -> tuple[int, int]:
    """Return (line number, row number) for a value of the PLACE column."""
    return divmod(place, 1 << _ROW_BITS)


def trace_sample(dataset: Dataset, index: int) -> list[Json]:
    """Return the origin of each row in the sample at `index`. Only a packed sample has more than one.

    An origin has the keys `file`, `line`, `row` and `index`. The first three may be None if upstream has read or
    encoded the rows.
    """
    packs = getattr(dataset, 'packed_idx', None)
    if packs:
        origins = []
        for row_index in packs[index]:
            origins += trace_sample(dataset.dataset, row_index)
        return origins

    row = _read_origin_columns(dataset, index)
    line = None
    row_number = None
    if row.get(PLACE):
        line, row_number = decode_place(row[PLACE])
    return [{'file': row.get('dataset'), 'line': line, 'row': row_number, 'index': index}]


def _read_origin_columns(dataset: Dataset, index: int) -> Row:
    """Return the row's `dataset` column, in which upstream names its file, and its PLACE column, where they exist."""
    rows = getattr(dataset, 'dataset', dataset)  # upstream's lazy dataset wraps the rows
    if not isinstance(rows, datasets.Dataset):
        return {}
    columns = [name for name in ('dataset', PLACE) if name in rows.column_names]
    if not columns:
        return {}
    return rows.select_columns(columns)[index]


def describe(origin: Json) -> str:
    """Describe an origin for the user, as in "train.jsonl, line 7"."""
    if origin['line'] is None:
        return f'row {origin["index"]} of the prepared dataset'
    text = f'{origin["file"]}, line {origin["line"]}'
    if origin['row'] > origin['line']:  # some line holds several rows, so the line alone does not identify the row
        text += f' (row {origin["row"]})'
    return text
