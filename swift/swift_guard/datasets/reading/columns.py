"""Decide what each column of a row means, such as `query` or `response`.

Most names come from upstream's own preprocessors, which each map their aliases to a standard column.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from swift_guard.upstream import Row, swift

# Upstream's three row formats, each with its own preprocessor. MESSAGES is also the name of that format's column.
MESSAGES = 'messages'
ALPACA = 'alpaca'  # `instruction`, `input` and `output`
RESPONSE = 'response'  # `query` and `response`

# Columns that are named after the speaker. They are used only if no other column holds a question or an answer.
_SPEAKER_COLUMNS = {'user': 'query', 'human': 'query', 'assistant': 'response', 'gpt': 'response', 'bot': 'response'}
# Columns that mean the same in every format.
_COMMON_COLUMNS = ('history', 'chosen', 'rejected', 'rejected_response', 'rejected_messages')
# Upstream takes these for the answer. Beside another answer column, they often hold the entire conversation instead.
_VAGUE_COLUMNS = ('text', 'content')


def normalise_name(name: str) -> str:
    """Return a column's or a role's name in lower case, without surrounding spaces or a byte order mark."""
    return name.strip().strip('\ufeff').lower()


class ColumnPlan(NamedTuple):
    """How to read the rows that have one particular set of keys."""

    row_format: str  # MESSAGES, ALPACA or RESPONSE
    renames: dict[str, str]  # a key of the row -> its meaning, which is upstream's standard name for it
    conflicts: dict[str, list[str]]  # a meaning -> the keys that have an equal claim to it
    # Keys such as `text` that we did not take for the answer, although upstream has no rule against them.
    rival_answers: tuple[str, ...] = ()
    named_by_speaker: bool = False  # whether the question and the answer are in columns such as `user` and `bot`


class Columns:
    """Knows upstream's column names, and those that the user has mapped with `--columns`."""

    def __init__(self, user_mapping: dict[str, str]) -> None:
        self._user_mapping = {normalise_name(old): new for old, new in user_mapping.items()}
        self.preprocessors: Row = {
            MESSAGES: swift.dataset.MessagesPreprocessor(),
            ALPACA: swift.dataset.AlpacaPreprocessor(),
            RESPONSE: swift.dataset.ResponsePreprocessor(),
        }
        self._known_names = {*_SPEAKER_COLUMNS, *_COMMON_COLUMNS, *self._user_mapping, 'label', 'tools'}
        for preprocessor in self.preprocessors.values():
            self._known_names.update(preprocessor.columns)
        # `plan(keys)` is called for every row, and most rows of a file have the same keys.
        self.plan = lru_cache(maxsize=1024)(self._make_plan)

    def is_known(self, key: str) -> bool:
        """Tell whether the reader recognises this column name, either by itself or through `--columns`."""
        return normalise_name(key) in self._known_names

    def _make_plan(self, keys: tuple[str, ...]) -> ColumnPlan:
        """Decide the format of a row with these keys, and the meaning of each key."""
        renames = {}
        for key in keys:
            if normalise_name(key) in self._user_mapping:
                renames[key] = self._user_mapping[normalise_name(key)]
        name_of_key = {key: normalise_name(renames.get(key, key)) for key in keys}
        names = set(name_of_key.values())

        row_format = self._detect_format(names)
        meanings = self._meanings(row_format)
        named_by_speaker = row_format == RESPONSE and _has_only_speaker_columns(names, meanings)
        if named_by_speaker:
            meanings.update(_SPEAKER_COLUMNS)

        keys_by_meaning: dict[str, list[str]] = defaultdict(list)
        for key, name in name_of_key.items():
            if name in meanings:
                keys_by_meaning[meanings[name]].append(key)

        conflicts = {}
        rival_answers: tuple[str, ...] = ()
        for meaning, candidates in keys_by_meaning.items():
            standard_name = meaning
            if row_format == ALPACA and meaning == 'response' and 'output' in names:
                standard_name = 'output'
            best = _best_candidates(candidates, name_of_key, standard_name)
            if len(best) > 1:
                conflicts[meaning] = best
                continue
            winner = best[0]
            renames[winner] = meaning
            if meaning == 'response' and name_of_key[winner] != standard_name:
                rival_answers = tuple(key for key in candidates if key != winner)
        return ColumnPlan(row_format, renames, conflicts, rival_answers, named_by_speaker)

    def _detect_format(self, names: set[str]) -> str:
        """Return the format of a row whose columns have these normalised names."""
        aliases = self.preprocessors[MESSAGES].columns
        if any(aliases.get(name) == MESSAGES for name in names):
            return MESSAGES
        if 'instruction' in names and 'input' in names:
            return ALPACA
        return RESPONSE

    def _meanings(self, row_format: str) -> dict[str, str]:
        """Return the meaning of each column name in this format."""
        meanings = dict(self.preprocessors[row_format].columns)
        for name in _COMMON_COLUMNS:
            meanings[name] = name
        if row_format == ALPACA:
            # The Alpaca preprocessor builds the query from these two columns, so no column is the query itself.
            meanings = {name: meaning for name, meaning in meanings.items() if meaning != 'query'}
            meanings.update(instruction='instruction', input='input')
        return meanings


def _has_only_speaker_columns(names: set[str], meanings: dict[str, str]) -> bool:
    """Tell whether the question and the answer are only in columns that name a speaker, such as `user` and `bot`."""
    if any(meanings.get(name) in ('query', 'response') for name in names):
        return False
    speaker_meanings = {_SPEAKER_COLUMNS.get(name) for name in names}
    return 'query' in speaker_meanings and 'response' in speaker_meanings


def _best_candidates(candidates: list[str], name_of_key: dict[str, str], standard_name: str) -> list[str]:
    """Return the best of several keys that could fill the same standard column. A tie gives several keys.

    A key that is called `standard_name` wins. The vague names `text` and `content` lose to any other name.
    """
    with_standard_name = [key for key in candidates if name_of_key[key] == standard_name]
    if with_standard_name:
        return with_standard_name
    with_specific_name = [key for key in candidates if name_of_key[key] not in _VAGUE_COLUMNS]
    return with_specific_name or candidates
