"""The rows of a JSON file: one on each line, in an array, or in an array that an object wraps. The name is no guide."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from swift_guard.datasets.reading import guesses, text, turns
from swift_guard.datasets.reading.columns import MESSAGES, folded
from swift_guard.datasets.reading.text import Malformed, Record
from swift_guard.upstream import Row

MAX_DEPTH = 64
_BLOCK_CHARACTERS = 1 << 20
_BLANK = re.compile(r'[ \t\r\n\ufeff]*')  # files that were joined have marks in the middle
_SURROGATE = re.compile(r'\\u[dD][89a-fA-F]')
_CONVERSATION_ID = re.compile(r'(conv|conversation|dialog|dialogue|chat|session|thread)_?id')
# A row with one of these columns is a whole sample, and cannot be a turn of a longer dialogue.
_WHOLE_SAMPLE = frozenset({MESSAGES, 'conversation', 'conversations', 'chosen'})
# Beside an array of rows, these keys describe the file.
_ABOUT_THE_FILE = ('name', 'title', 'description', 'info', 'note', 'notes', 'comment', 'author', 'citation')


class Number(float):
    """Remembers how it was written, in case it turns out to be text."""

    written: str

    def __new__(cls, written: str) -> 'Number':
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __reduce__(self) -> tuple[object, ...]:
        return float, (float(self),)


class _MinusZero(int):
    written = '-0'  # the one integer that Python spells otherwise

    def __reduce__(self) -> tuple[object, ...]:
        return int, ()


def _integer(written: str) -> int:
    return _MinusZero() if written == '-0' else int(written)


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, object]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKey(f'The key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} occurs twice')
    return result


_decode = json.JSONDecoder(parse_float=Number, parse_int=_integer, object_pairs_hook=_object, strict=False).raw_decode


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in nested for item in items if isinstance(item, (dict, list))]):
            return False
    return True


class _Scanner:
    """Holds one block of the file, or one row if that is longer."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self.line = '', 0, 1

    def _advance(self, to: int) -> None:
        self.line += self._text.count('\n', self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = self._text[self._at :]
        if len(held) > text.MAX_ROW_CHARACTERS:
            raise text.too_large(self._path, self.line)
        more = self._file.read(min(max(_BLOCK_CHARACTERS, len(held)), text.MAX_ROW_CHARACTERS + 1 - len(held)))
        self._text, self._at = held + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not blank; empty at the end."""
        while True:
            self._advance(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def fail(self, problem: str) -> Malformed:
        return Malformed(self._path, self.line, f'{problem}. Fix or remove that row.')

    def row(self) -> Record:
        if (first := self.peek()) != '{':
            raise self.fail(f'A row should begin here with "{{", but {f"{first!r} does" if first else "the file ends"}')
        while True:
            try:
                value, end = _decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut_by_the_block = error.msg.startswith('Unterminated') or len(self._text) - error.pos < 16
                later = self._text.count('\n', self._at, error.pos)
                if not (cut_by_the_block and self._read_more()):
                    where = f' on line {self.line + later}' if later else ''
                    raise self.fail(f'Invalid JSON: {error.msg.removesuffix(" starting at")}{where}') from None
            except RecursionError:
                raise self.fail(f'It is nested over {MAX_DEPTH} deep') from None
            except ValueError as error:
                raise self.fail(str(error)) from None
        return self._record(value, end)

    def _record(self, value: object, end: int) -> Record:
        written = self._text[self._at : end]
        if written.count('{') + written.count('[') > MAX_DEPTH and _too_deep(value):
            raise self.fail(f'It is nested over {MAX_DEPTH} deep')
        record = Record(self.line, value, '\\u' in written and bool(_SURROGATE.search(written)))
        self.line += written.count('\n')
        self._at = end
        return record

    def following_lines(self) -> Iterator[Record]:
        """The usual file at little cost. It stops short of anything else, and leaves that to `row`."""
        while self._text.startswith('\n{', self._at):
            self._at, self.line = self._at + 1, self.line + 1
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError):
                return
            yield self._record(value, end)

    def array(self) -> Iterator[Record]:
        while not self.take(']'):
            yield self._inner_conversation() if self.peek() == '[' else self.row()
            if not self.take(',') and self.peek() != ']':
                but = '' if self.peek() else ', but the file ends'
                raise self.fail(f'Invalid JSON: "," or "]" should follow the row{but}')

    def _inner_conversation(self) -> Record:
        """Read an array of messages that is itself an element of the file's array."""
        line = self.line
        self.take('[')
        if self.peek() == '{':
            elements = list(self.array())
            if all(turns.is_message(element.fields) for element in elements):
                return _conversation(line, elements)
        raise Malformed(self._path, line, 'A row is an array, but not of messages. Write it as an object.')


def _conversation(line: int, messages: list[Record]) -> Record:
    """Return the row that holds these messages."""
    fields = {MESSAGES: [message.fields for message in messages]}
    return Record(line, fields, any(message.spells_surrogates for message in messages))


def is_a_lone_message(fields: Row, is_known: Callable[[str], bool]) -> bool:
    """Tell whether an object is one message, and not a row that has a `role` column beside its question."""
    if not turns.is_message(fields):
        return False
    return not any(is_known(key) for key in fields if folded(key) not in ('content', 'label'))


def _is_one_conversation(messages: list[Row]) -> bool:
    """Tell whether the user speaks in these messages, and no id assigns them to several conversations."""
    ids: set[str] = set()
    for message in messages:
        ids.update(str(value) for key, value in message.items() if _CONVERSATION_ID.fullmatch(folded(key)))
    return len(ids) <= 1 and any(turns.speaker(message) == 'user' for message in messages)


class _Arrays:
    """Reads the top-level arrays of a file. Each is either one conversation or a list of rows."""

    def __init__(self, path: Path, scanner: _Scanner, is_known: Callable[[str], bool]) -> None:
        self._path = path
        self._scanner = scanner
        self._is_known = is_known

    def read(self, is_first: bool) -> Iterator[Record]:
        """Yield the rows of the array whose opening bracket was just taken."""
        line = self._scanner.line
        elements = self._scanner.array()
        head = list(itertools.islice(elements, 2))
        if head and is_a_lone_message(head[0].fields, self._is_known):
            head += elements
            if _is_one_conversation([element.fields for element in head]):
                yield _conversation(line, head)
                return

        may_be_turns = len(head) > 1 and _WHOLE_SAMPLE.isdisjoint(map(folded, head[0].fields))
        yield from head
        yield from elements
        is_on_one_line = self._scanner.line == line
        has_next_line = bool(self._scanner.peek()) and self._scanner.line > line
        if may_be_turns and is_on_one_line and (has_next_line or (not is_first and line > 1)):
            keys = ', '.join(list(head[0].fields)[:20])
            raise Malformed(
                self._path,
                line,
                f'The line is an array of objects (with {keys}), which could be separate rows or the turns of one '
                'dialogue. Put each row on its own line, or give each turn a "role" (user or assistant) and "content".',
            )


def _unwrapped(path: Path, only: Record, is_known: Callable[[str], bool]) -> list[Record]:
    """Return the rows that a file's only object wraps, or that object if it is a row itself."""
    lists = {key: value for key, value in only.fields.items() if isinstance(value, list) and value}
    tables = {key: rows for key, rows in lists.items() if all(isinstance(row, dict) for row in rows)}
    if not tables or any(map(is_known, only.fields)):
        return [only]
    if any(is_a_lone_message(rows[0], is_known) for rows in tables.values()):
        return [only]  # a conversation under a name that --columns can give
    if len(tables) > 1:
        raise Malformed(path, only.line, f'It holds rows under each of {", ".join(tables)}. Give each its own file.')
    texts = {key: value for key, value in only.fields.items() if guesses.is_prose(value)}
    shared = [key for key in guesses.possible_prompts(texts) if folded(key) not in _ABOUT_THE_FILE]
    if shared:
        problem = f'The rows under {next(iter(tables))!r} may depend on the text under {shared[0]!r}.'
        raise Malformed(path, only.line, f'{problem} Add that text to each question, or remove its key.')
    return [only._replace(fields=row) for rows in tables.values() for row in rows]


def records(path: Path, encoding: str, is_known: Callable[[str], bool], *, as_dialogues: bool) -> Iterator[Record]:
    """Yield the file's rows. `is_known` tells a column's name from a wrapper's.

    Without `as_dialogues`, the elements of an array are rows even if they look like messages.
    """
    with text.opened(path, encoding) as file:
        scanner = _Scanner(path, file)
        arrays = _Arrays(path, scanner, is_known)
        first = True
        while scanner.peek():
            if scanner.take('['):
                yield from arrays.read(first) if as_dialogues else scanner.array()
            else:
                record = scanner.row()
                yield from _unwrapped(path, record, is_known) if first and not scanner.peek() else [record]
                yield from scanner.following_lines()
            first = False
