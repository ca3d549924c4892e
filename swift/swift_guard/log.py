import functools
import itertools
import logging
from collections.abc import Iterable

logger = logging.getLogger('swift_guard')

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter('[%(levelname)s:swift-guard] %(message)s'))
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


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
