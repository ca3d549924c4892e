"""A fast path for the usual record, which needs no translation and cannot fail any check.

`Standardiser` gives the same result for such a record, only more slowly. A property test keeps the two equal.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from swift_guard.datasets.reading import row_formats
from swift_guard.datasets.reading.columns import MESSAGES, Columns
from swift_guard.upstream import Row, swift

_TEXT_COLUMNS = frozenset({'query', 'response', 'system', 'instruction', 'input'})
_SIMPLE_MESSAGE_KEYS = (('role', 'content'), ('from', 'value'))
_SIMPLE_ROLES = frozenset({'system', 'user', 'human', 'assistant', 'gpt'})


def are_simple_messages(messages: object) -> bool:
    """Tell whether a value is a non-empty list of text messages that upstream reads correctly as they are."""
    if type(messages) is not list or not messages:
        return False
    for message in messages:
        if type(message) is not dict or tuple(message) not in _SIMPLE_MESSAGE_KEYS:
            return False
        role, content = message.values()
        if type(role) is not str or role not in _SIMPLE_ROLES or type(content) is not str:
            return False
    # A second system message has to be merged into the first.
    may_have_second_system = len(messages) > 1 and 'system' in messages[1].values()
    return not may_have_second_system


class _Recipe(NamedTuple):
    """How to standardise the records that have one particular set of keys."""

    standard_names: tuple[str, ...]  # upstream's name for each of the record's keys, in their order
    text_columns: tuple[str, ...]  # the standard names whose values must be strings
    preprocess: Callable[[Row], Row]  # upstream's preprocessor for this format


class FastPath:
    """Standardises simple records by renaming their keys and calling upstream's preprocessor."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._special_keys = row_formats.SPECIAL_KEYS.union(swift.dataset.RowPreprocessor.standard_keys)
        self._recipe_for = lru_cache(maxsize=1024)(self._make_recipe)

    def standardise(self, fields: Row) -> Row | None:
        """Return the standard row, or None if the record needs the `Standardiser`."""
        recipe = self._recipe_for(tuple(fields))
        if recipe is None:
            return None
        row = dict(zip(recipe.standard_names, fields.values(), strict=True))
        for name in recipe.text_columns:
            if type(row[name]) is not str:
                return None
        if MESSAGES in row and not are_simple_messages(row[MESSAGES]):
            return None
        return recipe.preprocess(row)

    def _make_recipe(self, keys: tuple[str, ...]) -> _Recipe | None:
        """Return the recipe for records with these keys, or None if the keys alone rule out the fast path."""
        plan = self._columns.plan(keys)
        meanings = set(plan.renames.values())
        if plan.row_format == MESSAGES:
            has_simple_columns = MESSAGES in meanings and meanings <= {MESSAGES, 'system'}
        else:
            has_simple_columns = 'response' in meanings and meanings <= _TEXT_COLUMNS
        if not has_simple_columns:
            return None

        standard_names = tuple(plan.renames.get(key, key) for key in keys)
        if len(set(standard_names)) < len(standard_names):
            return None
        if 'solution' in keys:  # this column is kept under its own name too, for GRPO's rewards
            return None

        other_keys = [key for key in keys if key not in plan.renames]
        if plan.named_by_speaker and other_keys:  # another column may be the real text
            return None
        if any(self._columns.is_known(key) or key in self._special_keys for key in other_keys):
            return None

        preprocess = self._columns.preprocessors[plan.row_format].preprocess
        return _Recipe(standard_names, tuple(meanings & _TEXT_COLUMNS), preprocess)
