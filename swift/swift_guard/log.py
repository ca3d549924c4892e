"""swift-guard's logger, and helpers that format values for messages."""

import functools
import logging
import os
from collections.abc import Iterable

logger = logging.getLogger('swift_guard')

# The launcher sets this variable for the ranks when SWIFT_GUARD_CONSOLE=quiet.
QUIET_VARIABLE = '_SWIFT_GUARD_QUIET'
# The quiet console filters line by line. This character tells it that a line continues one of our messages.
CONTINUED = '\x1f'


def marked(text: str) -> str:
    """Prefix each line after the first with CONTINUED, so that SWIFT_GUARD_CONSOLE=quiet shows the entire message.

    The console's filter removes the prefix again. Without the quiet console, the text is returned unchanged.
    """
    if QUIET_VARIABLE not in os.environ:
        return text
    return text.replace('\n', f'\n{CONTINUED}')


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return marked(super().format(record))


_handler = logging.StreamHandler()
_handler.setFormatter(_Formatter('[%(levelname)s:swift-guard] %(message)s'))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False  # otherwise a handler on the root logger would print each message again


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged the same text."""
    logger.warning(message)


def printable(text: str) -> str:
    """Escape control characters other than newlines, so that a user's text cannot send commands to a terminal."""
    characters = []
    for character in text:
        if character.isprintable() or character == '\n':
            characters.append(character)
        else:
            characters.append(ascii(character)[1:-1])  # the escape sequence, without its quotes
    return ''.join(characters)


def spans(numbers: Iterable[int]) -> str:
    """Format numbers as ranges. 0, 1, 2, 3 and 7 become `0-3, 7`."""
    ranges: list[list[int]] = []
    for number in sorted(numbers):
        if ranges and number == ranges[-1][-1] + 1:
            ranges[-1].append(number)
        else:
            ranges.append([number])
    parts = []
    for members in ranges:
        if len(members) == 1:
            parts.append(str(members[0]))
        else:
            parts.append(f'{members[0]}-{members[-1]}')
    return ', '.join(parts)


def duration(seconds: float) -> str:
    """Format a time in its two largest units, such as `3 min 20 s` or `2 d 5 h`."""
    if seconds < 59.95:  # anything more would be rounded to "60.0 s"
        return f'{seconds:.1f} s'
    minutes, rest = divmod(round(seconds), 60)
    hours = minutes // 60
    if hours == 0:
        return f'{minutes} min {rest} s'
    if hours < 48:
        return f'{hours} h {minutes % 60} min'
    return f'{hours // 24} d {hours % 24} h'
