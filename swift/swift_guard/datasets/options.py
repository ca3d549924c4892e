"""Which data flags the user gave, as opposed to upstream's defaults. Kept off the arguments, which are saved."""

import weakref
from contextvars import ContextVar

from swift_guard.upstream import Arguments

# True while rows should carry their line, for the tokenising stage to name.
places_wanted: ContextVar[bool] = ContextVar('places_wanted', default=False)

_defaulted: set[tuple[int, str]] = set()


def note_default(args: Arguments, flag: str) -> None:
    _defaulted.add((id(args), flag))
    weakref.finalize(args, _defaulted.discard, (id(args), flag))


def is_default(args: Arguments, flag: str) -> bool:
    return (id(args), flag) in _defaulted
