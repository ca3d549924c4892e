"""Choose the Arrow type of each column, and convert rows to Arrow tables.

The types are chosen after all rows have been seen, so a column or a type may first appear on the last line.
"""

import json
import re
from typing import Any

from swift_guard.upstream import Features, Row, Table, pa

# Cells that are plain numbers. "007" is not one, and neither is a number with too many digits for 64 bits.
_INTEGER = re.compile(r'-?(0|[1-9]\d{0,17})')
_DECIMAL = re.compile(r'-?(0|[1-9]\d{0,14})?\.\d+([eE][-+]?\d+)?|-?[1-9][eE][-+]?\d+')
_BOOLEANS = {'true': True, 'false': False}

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(',', ':')).encode


class Schema:
    """Infers the types of a file's columns. Call `observe` for every batch, then `features`, then `table`.

    `standard` says that the rows are upstream's standard rows, some of whose columns have a fixed type. `from_cells`
    says that they come from a CSV file, where every value is a string and a column of plain numbers becomes numeric.
    """

    def __init__(self, *, standard: bool, from_cells: bool) -> None:
        self._fixed_features = _standard_features() if standard else {}
        self._from_cells = from_cells
        # The Arrow type of each column so far. None means that no single type holds all values, so they become JSON.
        self._arrow_types: dict[str, Any] = {}
        # For a CSV file, the Python types that the cells of each column look like.
        self._cell_types: dict[str, set[type]] = {}

    def observe(self, rows: list[Row]) -> None:
        """Widen the columns' types so that they also hold these rows."""
        all_columns: Row = {}  # only the keys matter, in the order of their first appearance
        for row in rows:
            all_columns.update(row)

        for name in all_columns:
            arrow_type = self._arrow_types.setdefault(name, pa.null())
            if name in self._fixed_features or arrow_type is None:
                continue
            values = [row[name] for row in rows if row.get(name) is not None]
            if self._fixed_features and name.endswith('tools') and not all(isinstance(value, str) for value in values):
                self._arrow_types[name] = None  # a single Arrow type would give each tool the keys of all other tools
                continue
            if self._from_cells and name != 'rejected_response':  # a response stays text, even if it is a number
                self._cell_types.setdefault(name, set()).update(map(_cell_type, values))
            self._arrow_types[name] = _widen(arrow_type, name, values)

    def features(self) -> Features:
        """Return the `datasets` features of all rows that were observed."""
        from datasets import Features, Json

        arrow_type_of_cells: dict[type, Any] = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
        typed_columns = {}
        for name, arrow_type in self._arrow_types.items():
            cell_type = self._converted_type(name)
            if cell_type is not None:
                typed_columns[name] = arrow_type_of_cells[cell_type]
            elif arrow_type is not None:
                typed_columns[name] = arrow_type
        inferred = Features.from_arrow_schema(pa.schema(typed_columns))

        features = {}
        for name in self._arrow_types:
            features[name] = self._fixed_features.get(name) or inferred.get(name) or Json()
        return Features(features)

    def table(self, rows: list[Row], features: Features) -> Table:
        """Convert the rows to an Arrow table with these features."""
        arrow_schema = features.arrow_schema
        arrays = []
        for field in arrow_schema:
            values = [row.get(field.name) for row in rows]
            cell_type = self._converted_type(field.name)
            if cell_type is not None:
                values = _convert_cells(values, cell_type)
            arrays.append(_to_array(values, field.type))
        return pa.Table.from_arrays(arrays, schema=arrow_schema)

    def _converted_type(self, name: str) -> type | None:
        """Return int, float or bool if all cells of this CSV column look like that type. Otherwise return None."""
        cell_types = self._cell_types.get(name)
        if not cell_types:
            return None
        if cell_types == {int}:
            return int
        if cell_types <= {int, float}:
            return float
        if cell_types == {bool}:
            return bool
        return None


def _standard_features() -> Row:
    """Return the types that upstream's preprocessors write, so that our rows can be joined to a hub dataset's."""
    from datasets import Json, List, Value
    from swift.dataset import RowPreprocessor

    json_lists = ['messages']
    if hasattr(RowPreprocessor, '_normalize_tools'):  # from ms-swift 4.6.0 on
        json_lists.append('tools')

    features = {}
    for prefix in ('', 'rejected_', 'positive_', 'negative_'):
        for name in json_lists:
            features[prefix + name] = List(Json())
    for name in ('images', 'teacher_images'):
        features[name] = List({'bytes': Value('binary'), 'path': Value('string')})
    for name in ('objects', 'chat_template_kwargs'):
        features[name] = Json()
    return features


def _widen(arrow_type: Any, name: str, values: list[object]) -> Any:
    """Return an Arrow type that holds both `arrow_type` and these values, or None if there is no such type."""
    try:
        schemas = [pa.schema({name: arrow_type}), pa.schema({name: pa.array(values).type})]
        return pa.unify_schemas(schemas, promote_options='permissive').field(name).type
    except (pa.ArrowException, OverflowError):
        return None


def _cell_type(cell: object) -> type:
    """Return the type that the text of a CSV cell looks like."""
    if not isinstance(cell, str):
        return object
    if _INTEGER.fullmatch(cell):
        return int
    if _DECIMAL.fullmatch(cell):
        return float
    if cell.lower() in _BOOLEANS:
        return bool
    return str


def _convert_cells(cells: list[Any], cell_type: type) -> list[Any]:
    """Convert the text of each cell to int, float or bool. A missing cell stays None."""
    if cell_type is bool:
        return [None if cell is None else _BOOLEANS[cell.lower()] for cell in cells]
    return [None if cell is None else cell_type(cell) for cell in cells]


def _to_array(values: list[Any], arrow_type: Any) -> Any:
    """Return one column as an Arrow array. Values of a JSON type are serialised first."""
    if arrow_type == pa.json_():
        texts = [None if value is None else _to_json(value) for value in values]
        return pa.array(texts, pa.string()).cast(arrow_type)
    if arrow_type == pa.list_(pa.json_()):
        text_lists = [None if items is None else list(map(_message_to_json, items)) for items in values]
        return pa.array(text_lists, pa.list_(pa.string())).cast(arrow_type)
    return pa.array(values, arrow_type)


def _message_to_json(item: object) -> str:
    """Serialise a list item as `_to_json` does, but faster for a simple message.

    The JSON encoder has a set-up cost at each call, except for a string.
    """
    if type(item) is dict and tuple(item) == ('role', 'content'):
        return f'{{"role":{_to_json(item["role"])},"content":{_to_json(item["content"])}}}'
    return _to_json(item)
