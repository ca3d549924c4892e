"""Work out which columns of a file unpatched ms-swift takes for the question and the response, without importing it.

reading/columns.py gets the same names from upstream's preprocessors. A test checks that the two agree.
"""

import math
import re
from dataclasses import dataclass

from swift_guard.datasets.reading.columns import normalise_name
from swift_guard.upstream import Row

QUESTION = 'query'
RESPONSE = 'response'
MESSAGES = 'messages'

# A standard column -> the names that upstream accepts for it.
NAMES = {
    MESSAGES: ('messages', 'conversation', 'conversations'),
    QUESTION: ('query', 'prompt', 'input', 'instruction', 'question', 'problem'),
    RESPONSE: (
        'response', 'answer', 'output', 'targets', 'target', 'answer_key', 'answers', 'solution', 'text', 'completion',
        'content',
    ),
}  # fmt: skip
_WORDS = {QUESTION: 'question', RESPONSE: 'response'}

_NUMBER = re.compile(r'\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*')
_DATE = re.compile(r'\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d)?')  # Arrow reads a column of these as timestamps.


@dataclass
class UpstreamColumns:
    """The columns of one file."""

    names: dict[str, str]  # each key of the rows -> its name after --columns
    messages: str  # the key of the dialogues, or '' if the rows have a question and a response
    used: dict[str, list[str]]  # QUESTION and RESPONSE -> the keys that upstream reads them from

    def describe_ignored(self, meaning: str) -> str | None:
        """Name the columns that hold the question or the response, if upstream reads none of them."""
        if self.used[meaning]:
            return None
        accepted = NAMES[meaning]
        if meaning == RESPONSE:
            accepted += ('chosen',)
        keys = [key for key, name in self.names.items() if normalise_name(name) in accepted]
        if not keys:
            return None
        return f'the {_WORDS[meaning]} is in {" or ".join(map(repr, keys)):.100}, which ms-swift does not read'

    def describe_retyped(self, meaning: str, rows: list[Row], is_table: bool) -> str | None:
        """Give an example of a question or a response that upstream reads as a number."""
        for key in self.used[meaning]:
            values = [row[key] for row in rows if row.get(key) is not None]
            pattern = _NUMBER if is_table else _DATE
            if values and all(isinstance(value, str) and pattern.fullmatch(value) for value in values):
                return f'the column {key!r:.40} has only values such as {values[0]!r:.40}'
            for value in values:
                if is_number(value):
                    return f'the column {key!r:.40} has the number {value!r:.40}'
        return None


def of_rows(rows: list[Row], renames: dict[str, str]) -> UpstreamColumns:
    """Return the columns of these rows, in a job whose `--columns` is `renames`."""
    new_names = {old.lower(): new for old, new in renames.items()}
    names: dict[str, str] = {}
    for row in rows:
        for key in row:
            if key not in names:
                names[key] = new_names.get(key.lower(), key)

    messages = next((key for key, name in names.items() if name in NAMES[MESSAGES]), '')
    used = {meaning: _keys_for(meaning, names) for meaning in _WORDS}
    if 'instruction' in names.values() and 'input' in names.values():  # Upstream reads Alpaca's columns by name.
        used[QUESTION] = _keys_named(names, 'instruction', 'input')
        used[RESPONSE] = _keys_named(names, 'output') or used[RESPONSE]
    return UpstreamColumns(names, messages, used)


def has_text(row: Row) -> bool:
    """Tell whether a row has a dialogue, a question or a response."""
    return any(value and normalise_name(key) in names for key, value in row.items() for names in NAMES.values())


def is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not (isinstance(value, float) and math.isnan(value))


def _keys_for(meaning: str, names: dict[str, str]) -> list[str]:
    """Return the key that upstream uses. Of several keys, it uses only one that has exactly the standard name."""
    candidates = [key for key, name in names.items() if name.lower() in NAMES[meaning]]
    if len(candidates) == 1:
        return candidates
    return _keys_named(names, meaning)


def _keys_named(names: dict[str, str], *wanted: str) -> list[str]:
    return [key for key, name in names.items() if name in wanted]
