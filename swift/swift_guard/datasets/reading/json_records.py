"""Parse a JSON file into records. The content decides how, not the file's extension.

The records may be one per line, in an array, or in an array that an object wraps. Python's `json` parses each record,
and `_Scanner` finds where records begin. A streaming parser would give neither line numbers nor numbers as written.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from swift_guard.datasets.reading import ambiguity, message_formats, text_files
from swift_guard.datasets.reading.columns import MESSAGES, normalise_name
from swift_guard.datasets.reading.text_files import MalformedFile, Record
from swift_guard.upstream import Row

MAX_DEPTH = 64  # levels of nested arrays and objects in one record
_TOO_DEEP = f'The row is nested more than {MAX_DEPTH} levels deep'

_BLOCK_CHARACTERS = 1 << 20  # how much of the file is read at a time
# A parse error this near to the end of the buffer may come from a token, such as `false`, that the buffer cuts in two.
_CUT_TOKEN_CHARACTERS = 16

_WHITESPACE = re.compile(r'[ \t\r\n\ufeff]*')  # concatenated files have byte order marks in the middle
_SURROGATE_ESCAPE = re.compile(r'\\u[dD][89a-fA-F]')
_CONVERSATION_ID = re.compile(r'(conv|conversation|dialog|dialogue|chat|session|thread)_?id')
# An object with one of these keys is a complete sample, and cannot be a turn of a longer dialogue.
_COMPLETE_SAMPLE_KEYS = frozenset({MESSAGES, 'conversation', 'conversations', 'chosen'})
# Beside an array of rows, these keys describe the file.
_FILE_METADATA_KEYS = ('name', 'title', 'description', 'info', 'note', 'notes', 'comment', 'author', 'citation')


def records(path: Path, encoding: str, is_known: Callable[[str], bool], *, as_dialogues: bool) -> Iterator[Record]:
    """Yield the file's records.

    `is_known` tells whether a key is the name of a column, as opposed to a key of an object that wraps the rows.
    Without `as_dialogues`, the elements of an array are records even if they look like the messages of one dialogue.
    """
    with text_files.open_text(path, encoding) as file:
        scanner = _Scanner(path, file)
        is_first_value = True
        while scanner.peek():
            if not scanner.take('['):
                record = scanner.read_object()
                if is_first_value and not scanner.peek():  # the file is a single object
                    yield from _unwrap(path, record, is_known)
                else:
                    yield record
                yield from scanner.read_following_lines()
            elif as_dialogues:
                yield from _read_rows_or_dialogue(path, scanner, is_known, is_first_value)
            else:
                yield from scanner.read_array()
            is_first_value = False


def is_single_message(fields: Row, is_known: Callable[[str], bool]) -> bool:
    """Tell whether an object is one message, and not a row that has a `role` column beside its question."""
    if not message_formats.is_message(fields):
        return False
    return not any(is_known(key) for key in fields if normalise_name(key) not in ('content', 'label'))


class _WrittenFloat(float):
    """A float that remembers how it was written. If it turns out to be a response, `1.50` must not become `1.5`."""

    written: str

    def __new__(cls, written: str) -> '_WrittenFloat':
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle and copy as a plain float."""
        return float, (float(self),)


class _MinusZero(int):
    """The integer `-0`, which is the only one that Python would write differently from the file."""

    written = '-0'

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle and copy as a plain 0."""
        return int, ()


def _parse_int(written: str) -> int:
    if written == '-0':
        return _MinusZero()
    return int(written)


def _build_object(pairs: list[tuple[str, object]]) -> Row:
    """Return the pairs as a dict. Raise if a key is repeated, where `json` would keep only the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        key_counts = Counter(key for key, _ in pairs)
        repeated_key, _ = key_counts.most_common(1)[0]
        raise ValueError(f'The key {repeated_key!r} occurs twice')
    return result


# `_decode(text, start)` returns the value that begins at `start`, and the index at which it ends.
_decode = json.JSONDecoder(
    parse_float=_WrittenFloat, parse_int=_parse_int, object_pairs_hook=_build_object, strict=False
).raw_decode


def _is_too_deep(value: Any) -> bool:
    """Tell whether the value is nested more than MAX_DEPTH levels deep. It goes level by level, without recursion."""
    containers = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, (dict, list))]
        if not next_level:
            return False
        containers = next_level
    return True


class _Scanner:
    """Walks through a JSON file and counts its lines. The buffer holds one block, or one record if that is longer."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path = path
        self._file = file
        self._buffer = ''
        self._position = 0  # in the buffer
        self.line = 1  # of that position

    def peek(self) -> str:
        """Skip whitespace, and return the next character without taking it. Return '' at the end of the file."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            assert whitespace  # the pattern also matches an empty text
            self.line += self._buffer.count('\n', self._position, whitespace.end())
            self._position = whitespace.end()
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ''

    def take(self, character: str) -> bool:
        """Consume the next character if it equals `character`, and return whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_object(self) -> Record:
        """Read the object that comes next, and extend the buffer until it holds all of that object."""
        first_character = self.peek()
        if not first_character:
            raise self._error('A row should begin here with "{", but the file ends')
        if first_character != '{':
            raise self._error(f'A row should begin here with "{{", but it begins with {first_character!r}')

        while True:
            try:
                value, end = _decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                self._read_more_or_raise(error)
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except ValueError as error:  # a repeated key, for example
                raise self._error(str(error)) from None
        return self._take_record(value, end)

    def read_following_lines(self) -> Iterator[Record]:
        """Yield objects for as long as each starts a new line. This is the fast path for the usual JSONL file.

        Anything else, including an error or the end of the buffer, stops it and is left to `read_object`.
        """
        while self._buffer.startswith('\n{', self._position):
            self._position += 1
            self.line += 1
            try:
                value, end = _decode(self._buffer, self._position)
            except (ValueError, RecursionError):
                return
            yield self._take_record(value, end)

    def read_array(self) -> Iterator[Record]:
        """Yield the elements of the array whose opening bracket was just taken."""
        while not self.take(']'):
            if self.peek() == '[':
                yield self._read_nested_dialogue()
            else:
                yield self.read_object()

            if not self.take(',') and self.peek() != ']':
                problem = 'Invalid JSON: "," or "]" should follow the row'
                if not self.peek():
                    problem += ', but the file ends'
                raise self._error(problem)

    def _read_nested_dialogue(self) -> Record:
        """Read an array of messages that is itself an element of the file's array."""
        line = self.line
        self.take('[')
        if self.peek() == '{':
            elements = list(self.read_array())
            if all(message_formats.is_message(element.fields) for element in elements):
                return _as_dialogue(line, elements)
        raise MalformedFile(self._path, line, 'The row is an array, but not of messages. Write the row as an object.')

    def _read_more(self) -> bool:
        """Discard the text before the position, and read more of the file. Return False at the end of the file."""
        unparsed = self._buffer[self._position :]
        if len(unparsed) > text_files.MAX_ROW_CHARACTERS:
            raise text_files.row_too_large_error(self._path, self.line)
        # Double the buffer for a long record, so that the record is not parsed again for each block.
        wanted = max(_BLOCK_CHARACTERS, len(unparsed))
        allowed = text_files.MAX_ROW_CHARACTERS + 1 - len(unparsed)
        new_text = self._file.read(min(wanted, allowed))
        self._buffer = unparsed + new_text
        self._position = 0
        return bool(new_text)

    def _read_more_or_raise(self, error: json.JSONDecodeError) -> None:
        """Extend the buffer if its end may have caused the parse error. Otherwise the JSON is invalid, so raise."""
        is_near_the_end = len(self._buffer) - error.pos < _CUT_TOKEN_CHARACTERS
        may_be_cut_off = error.msg.startswith('Unterminated') or is_near_the_end
        error_line = self.line + self._buffer.count('\n', self._position, error.pos)
        if may_be_cut_off and self._read_more():
            return

        problem = f'Invalid JSON: {error.msg.removesuffix(" starting at")}'
        if error_line != self.line:
            problem += f' on line {error_line}'
        raise self._error(problem) from None

    def _take_record(self, value: object, end: int) -> Record:
        """Return the record for a value that was just decoded, and move to its end."""
        text = self._buffer[self._position : end]
        # Counting brackets is cheap, and spares almost every record the walk through its levels.
        if text.count('{') + text.count('[') > MAX_DEPTH and _is_too_deep(value):
            raise self._error(_TOO_DEEP)
        has_surrogate_escape = '\\u' in text and bool(_SURROGATE_ESCAPE.search(text))
        record = Record(self.line, value, has_surrogate_escape)
        self.line += text.count('\n')
        self._position = end
        return record

    def _error(self, problem: str) -> MalformedFile:
        return MalformedFile(self._path, self.line, f'{problem}. Fix or remove that row.')


def _as_dialogue(line: int, messages: list[Record]) -> Record:
    """Return one record that holds these messages."""
    fields = {MESSAGES: [message.fields for message in messages]}
    return Record(line, fields, any(message.has_surrogate_escape for message in messages))


def _is_one_dialogue(messages: list[Row]) -> bool:
    """Tell whether the user speaks in these messages, and no id assigns them to several conversations."""
    conversation_ids = set()
    for message in messages:
        for key, value in message.items():
            if _CONVERSATION_ID.fullmatch(normalise_name(key)):
                conversation_ids.add(str(value))
    if len(conversation_ids) > 1:
        return False
    return any(message_formats.role_of(message) == 'user' for message in messages)


def _read_rows_or_dialogue(
    path: Path, scanner: _Scanner, is_known: Callable[[str], bool], is_first_value: bool
) -> Iterator[Record]:
    """Yield the records of a top-level array whose opening bracket was just taken.

    The array is either a list of rows, or the messages of one dialogue. Raise if it could be either.
    """
    start_line = scanner.line
    elements = scanner.read_array()
    first_elements = list(itertools.islice(elements, 2))
    if first_elements and is_single_message(first_elements[0].fields, is_known):
        first_elements += elements  # read the rest of the array
        if _is_one_dialogue([element.fields for element in first_elements]):
            yield _as_dialogue(start_line, first_elements)
            return

    may_be_turns = False
    if len(first_elements) > 1:
        may_be_turns = _COMPLETE_SAMPLE_KEYS.isdisjoint(map(normalise_name, first_elements[0].fields))
    yield from first_elements
    yield from elements

    # In a file with one array on each line, a line may well be one dialogue whose turns we do not recognise.
    is_on_one_line = scanner.line == start_line
    has_later_line = bool(scanner.peek()) and scanner.line > start_line
    has_earlier_line = not is_first_value and start_line > 1
    if may_be_turns and is_on_one_line and (has_later_line or has_earlier_line):
        keys = ambiguity.list_columns(first_elements[0].fields)
        raise MalformedFile(
            path,
            start_line,
            f'The line is an array of objects (with {keys}), which could be separate rows or the turns of one '
            'dialogue. Put each row on its own line, or give each turn a "role" (user or assistant) and "content".',
        )


def _unwrap(path: Path, wrapper: Record, is_known: Callable[[str], bool]) -> list[Record]:
    """Return the rows that a file's only object wraps, as in {"data": [...]}, or that object if it is a row itself."""
    row_lists = {key: value for key, value in wrapper.fields.items() if _is_list_of_objects(value)}
    if not row_lists or any(map(is_known, wrapper.fields)):
        return [wrapper]
    if any(is_single_message(rows[0], is_known) for rows in row_lists.values()):
        return [wrapper]  # a dialogue under a name that --columns can map
    if len(row_lists) > 1:
        keys = ', '.join(row_lists)
        raise MalformedFile(
            path, wrapper.line, f'The file holds rows under each of {keys}. Save each of these lists as its own file.'
        )
    rows_key = next(iter(row_lists))

    # Other text in the wrapper, such as an article, may be what the rows are about.
    texts = {key: value for key, value in wrapper.fields.items() if ambiguity.is_prose(value)}
    for key in ambiguity.possible_prompts(texts):
        if normalise_name(key) not in _FILE_METADATA_KEYS:
            raise MalformedFile(
                path,
                wrapper.line,
                f'The rows under {rows_key!r} may depend on the text under {key!r}. '
                f'Add that text to each question if the rows need it, and then remove {key!r} from the file.',
            )
    return [wrapper._replace(fields=row) for row in row_lists[rows_key]]


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
