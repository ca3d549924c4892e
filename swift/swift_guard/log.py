import functools
import itertools
import logging
import os
from collections.abc import Iterable

logger = logging.getLogger('swift_guard')

# Under the quiet console, which takes it out again, this starts each further line of one of our messages.
CONTINUED, QUIET_VARIABLE = '\x1f', '_SWIFT_GUARD_QUIET'


def marked(text: str) -> str:
    return text.replace('\n', f'\n{CONTINUED}') if QUIET_VARIABLE in os.environ else text


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return marked(super().format(record))


_handler = logging.StreamHandler()
_handler.setFormatter(_Formatter('[%(levelname)s:swift-guard] %(message)s'))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


def printable(text: str) -> str:
    """Users' text must not reach a terminal as control codes."""
    return ''.join(char if char.isprintable() or char == '\n' else ascii(char)[1:-1] for char in text)


def spans(numbers: Iterable[int]) -> str:
    """`0-3, 7`"""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return ', '.join(f'{run[0]}-{run[-1]}' if len(run) > 1 else str(run[0]) for run in members)


def duration(seconds: float) -> str:
    """In its two largest units."""
    if seconds < 59.95:
        return f'{seconds:.1f} s'
    minutes, hours = round(seconds) // 60, round(seconds) // 3600
    if not hours:
        return f'{minutes} min {round(seconds) % 60} s'
    return f'{hours // 24} d {hours % 24} h' if hours >= 48 else f'{hours} h {minutes % 60} min'


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
