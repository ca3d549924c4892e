"""Arrow types for rows that have all been seen, so that a key or a type may first appear on the last line."""

import json
import re
from typing import Any

from swift_guard.upstream import Features, Row, Table, pa

Rows = list[Row]

_INTEGER = re.compile(r'-?(0|[1-9]\d{0,17})')
_DECIMAL = re.compile(r'-?(0|[1-9]\d{0,14})?\.\d+([eE][-+]?\d+)?|-?[1-9][eE][-+]?\d+')
_BOOLEANS = {'true': True, 'false': False}
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(',', ':')).encode


def _dumps_message(item: object) -> str:
    """As `_dumps`, which is slow to start on anything but a string."""
    if type(item) is dict and tuple(item) == ('role', 'content'):
        return f'{{"role":{_dumps(item["role"])},"content":{_dumps(item["content"])}}}'
    return _dumps(item)


def _standard_features() -> Row:
    """As upstream's preprocessors write them, so that these rows can be joined to a hub dataset's."""
    from datasets import Json, List, Value
    from swift.dataset import RowPreprocessor

    names = ('messages', 'tools') if hasattr(RowPreprocessor, '_normalize_tools') else ('messages',)
    lists = (f'{side}{name}' for side in ('', 'rejected_', 'positive_', 'negative_') for name in names)
    images = List({'bytes': Value('binary'), 'path': Value('string')})
    return {
        **dict.fromkeys(lists, List(Json())),
        **dict.fromkeys(('images', 'teacher_images'), images),
        **dict.fromkeys(('objects', 'chat_template_kwargs'), Json()),
    }


def _cell_kind(cell: object) -> type:
    if not isinstance(cell, str):
        return object
    if _INTEGER.fullmatch(cell):
        return int
    return float if _DECIMAL.fullmatch(cell) else bool if cell.lower() in _BOOLEANS else str


class Schema:
    def __init__(self, *, standard: bool, from_cells: bool) -> None:
        """`from_cells`: the source was a table of strings, in which a column of plain numbers is numeric."""
        self._fixed, self._from_cells = _standard_features() if standard else {}, from_cells
        self._types: Row = {}  # None where no one Arrow type fits
        self._kinds: dict[str, set[type]] = {}

    def observe(self, rows: Rows) -> None:
        for name in dict.fromkeys(key for row in rows for key in row):
            known = self._types.setdefault(name, pa.null())
            if name in self._fixed or known is None:
                continue
            values = [row[name] for row in rows if row.get(name) is not None]
            if name.endswith('tools') and self._fixed and not all(isinstance(each, str) for each in values):
                self._types[name] = None  # one Arrow type would give each tool the others' keys
                continue
            if self._from_cells and name != 'rejected_response':
                self._kinds.setdefault(name, set()).update(map(_cell_kind, values))
            try:
                schemas = [pa.schema({name: each}) for each in (known, pa.array(values).type)]
                self._types[name] = pa.unify_schemas(schemas, promote_options='permissive').field(name).type
            except (pa.ArrowException, OverflowError):
                self._types[name] = None

    def _cell_type(self, name: str) -> type | None:
        kinds = self._kinds.get(name, set())
        holds: dict[type, set[type]] = {int: {int}, float: {int, float}, bool: {bool}}
        return next((kind for kind, fits in holds.items() if kinds and kinds <= fits), None)

    def features(self) -> Features:
        from datasets import Features, Json

        numeric = {int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
        types = {name: numeric.get(self._cell_type(name), kind) for name, kind in self._types.items()}  # type: ignore[arg-type]
        typed = {name: kind for name, kind in types.items() if kind is not None}
        inferred = Features.from_arrow_schema(pa.schema(typed))
        return Features({name: self._fixed.get(name) or inferred.get(name) or Json() for name in types})

    def table(self, rows: Rows, features: Features) -> Table:
        schema, arrays = features.arrow_schema, []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            if kind := self._cell_type(field.name):
                parse: Any = (lambda cell: _BOOLEANS[cell.lower()]) if kind is bool else kind
                values = [None if cell is None else parse(cell) for cell in values]
            if field.type == pa.json_():
                texts = [None if value is None else _dumps(value) for value in values]
                arrays.append(pa.array(texts, pa.string()).cast(field.type))
            elif field.type == pa.list_(pa.json_()):
                lists = [None if value is None else list(map(_dumps_message, value)) for value in values]
                arrays.append(pa.array(lists, pa.list_(pa.string())).cast(field.type))
            else:
                arrays.append(pa.array(values, field.type))
        return pa.Table.from_arrays(arrays, schema=schema)
