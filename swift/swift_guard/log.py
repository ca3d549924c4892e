import functools
import logging

logger = logging.getLogger('swift_guard')

_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter('[%(levelname)s:swift-guard] %(message)s'))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


def printable(text: str) -> str:
    """Users' text must not reach a terminal as control codes."""
    return ''.join(char if char.isprintable() or char == '\n' else ascii(char)[1:-1] for char in text)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
