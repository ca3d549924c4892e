"""The file and line that a row of a prepared dataset came from."""

from swift_guard.upstream import Dataset, Json, datasets

# The reader adds this column. One integer holds the line number, above ROW_BITS bits for the row's number.
PLACE = '_swift_guard_place'
ROW_BITS = 32


def of(dataset: Dataset, index: int) -> list[Json]:
    """Several for a pack. `file`, `line` and `row` are None where upstream has read or encoded the rows."""
    if packs := getattr(dataset, 'packed_idx', None):
        return [origin for each in packs[index] for origin in of(dataset.dataset, each)]
    table, row = getattr(dataset, 'dataset', dataset), {}
    if isinstance(table, datasets.Dataset) and (names := [n for n in ('dataset', PLACE) if n in table.column_names]):
        row = table.select_columns(names)[index]
    line, number = divmod(row[PLACE], 1 << ROW_BITS) if row.get(PLACE) else (None, None)
    return [{'file': row.get('dataset'), 'line': line, 'row': number, 'index': index}]


def in_words(origin: Json) -> str:
    if origin['line'] is None:
        return f'row {origin["index"]} of the prepared dataset'
    return f'{origin["file"]}, line {origin["line"]}' + (
        f' (row {origin["row"]})' if origin['row'] > origin['line'] else ''
    )
