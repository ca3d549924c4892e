"""Which of a row's keys mean what. The names are upstream's, asked of its own preprocessors."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from swift_guard.upstream import Row, swift

MESSAGES, ALPACA, RESPONSE = 'messages', 'alpaca', 'response'
_SPEAKERS = {'user': 'query', 'human': 'query', 'assistant': 'response', 'gpt': 'response', 'bot': 'response'}
_OURS = ('history', 'chosen', 'rejected', 'rejected_response', 'rejected_messages')
_VAGUE = ('text', 'content')  # often the whole conversation, beside the answer


def folded(key: str) -> str:
    return key.strip().strip('\ufeff').lower()


class Plan(NamedTuple):
    layout: str
    renames: dict[str, str]
    conflicts: dict[str, list[str]]  # a meaning -> the keys that all claim it
    passed_over: tuple[str, ...] = ()  # `text` or `content`, where upstream would not choose another key over them
    by_speaker: bool = False  # whether the question and the answer are named after who says them


class Columns:
    def __init__(self, given: dict[str, str]) -> None:
        self._given = {folded(old): new for old, new in given.items()}
        self.preprocessors: Row = {
            MESSAGES: swift.dataset.MessagesPreprocessor(),
            ALPACA: swift.dataset.AlpacaPreprocessor(),
            RESPONSE: swift.dataset.ResponsePreprocessor(),
        }
        aliases = (name for preprocessor in self.preprocessors.values() for name in preprocessor.columns)
        self._known = {*aliases, *_SPEAKERS, *_OURS, *self._given, 'label', 'tools'}
        self.plan = lru_cache(maxsize=1024)(self._plan)

    def is_known(self, key: str) -> bool:
        return folded(key) in self._known

    def _plan(self, keys: tuple[str, ...]) -> Plan:
        renames = {key: self._given[folded(key)] for key in keys if folded(key) in self._given}
        names = {key: folded(renames.get(key, key)) for key in keys}
        if any(self.preprocessors[MESSAGES].columns.get(name) == MESSAGES for name in names.values()):
            layout = MESSAGES
        else:
            layout = ALPACA if {'instruction', 'input'} <= set(names.values()) else RESPONSE
        meanings = {**self.preprocessors[layout].columns, **{name: name for name in _OURS}}
        by_speaker = False
        if layout == ALPACA:
            meanings = {name: meaning for name, meaning in meanings.items() if meaning != 'query'}
            meanings.update(instruction='instruction', input='input')
        elif layout == RESPONSE:
            said = {meanings.get(name) for name in names.values()} & {'query', 'response'}
            if not said and {_SPEAKERS.get(name) for name in names.values()} >= {'query', 'response'}:
                meanings.update(_SPEAKERS)
                by_speaker = True

        claims: dict[str, list[str]] = defaultdict(list)
        for key, name in names.items():
            if name in meanings:
                claims[meanings[name]].append(key)
        conflicts = {}
        passed_over: tuple[str, ...] = ()
        for meaning, claimants in claims.items():
            own = 'output' if (layout, meaning) == (ALPACA, 'response') and 'output' in names.values() else meaning
            best = [key for key in claimants if names[key] == own]
            best = best or [key for key in claimants if names[key] not in _VAGUE] or claimants
            if len(best) == 1:
                renames[best[0]] = meaning
                if meaning == 'response' and names[best[0]] != own:
                    passed_over = tuple(key for key in claimants if key != best[0])
            else:
                conflicts[meaning] = best
        return Plan(layout, renames, conflicts, passed_over, by_speaker)
