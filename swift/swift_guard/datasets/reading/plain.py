"""A short way for the usual row, which needs no tidying and can fail no check. `Standardiser` gives the same result."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from swift_guard.datasets.reading import layouts
from swift_guard.datasets.reading.columns import MESSAGES, Columns
from swift_guard.upstream import Row, swift

_TEXTS = frozenset({'query', 'response', 'system', 'instruction', 'input'})
_MESSAGE_KEYS = (('role', 'content'), ('from', 'value'))
_ROLES = frozenset({'system', 'user', 'human', 'assistant', 'gpt'})


class _Shape(NamedTuple):
    names: tuple[str, ...]  # of the row's keys, in upstream's terms
    texts: tuple[str, ...]
    preprocess: Callable[[Row], Row]


def are_plain(messages: object) -> bool:
    if type(messages) is not list:
        return False
    for message in messages:
        if type(message) is not dict or tuple(message) not in _MESSAGE_KEYS:
            return False
        role, content = message.values()
        if type(role) is not str or role not in _ROLES or type(content) is not str:
            return False
    return bool(messages) and not (len(messages) > 1 and 'system' in messages[1].values())


class PlainRows:
    def __init__(self, columns: Columns) -> None:
        self._columns, self._special = columns, layouts.KEYS.union(swift.dataset.RowPreprocessor.standard_keys)
        self._shape = lru_cache(maxsize=1024)(self._find_shape)

    def _find_shape(self, keys: tuple[str, ...]) -> _Shape | None:
        plan = self._columns.plan(keys)
        names, meanings = tuple(plan.renames.get(key, key) for key in keys), set(plan.renames.values())
        needed, allowed = (MESSAGES, {MESSAGES, 'system'}) if plan.layout == MESSAGES else ('response', _TEXTS)
        if needed not in meanings or not meanings <= allowed or len(set(names)) < len(names) or 'solution' in keys:
            return None
        if plan.by_speaker and len(keys) > len(plan.renames):  # another column may be the real text
            return None
        if any(self._columns.is_known(key) or key in self._special for key in keys if key not in plan.renames):
            return None
        return _Shape(names, tuple(meanings & _TEXTS), self._columns.preprocessors[plan.layout].preprocess)

    def __call__(self, fields: Row) -> Row | None:
        """None if the row is not plain."""
        if not (shape := self._shape(tuple(fields))):
            return None
        row = dict(zip(shape.names, fields.values(), strict=True))
        for name in shape.texts:
            if type(row[name]) is not str:
                return None
        return shape.preprocess(row) if MESSAGES not in row or are_plain(row[MESSAGES]) else None
