"""State that the dataset patches share: which data flags have their default, and whether rows keep their line number.

None of this is stored on upstream's arguments object, because that object is saved with each checkpoint.
"""

import weakref
from contextvars import ContextVar

from swift_guard.upstream import Arguments

# While this is true, the reader gives each row a column with its line number (see common/origins.py). A later stage
# can then name the line of a row that fails to encode.
keep_line_numbers: ContextVar[bool] = ContextVar('places_wanted', default=False)

# (id of an arguments object, flag name) for each flag that the user did not give.
_flags_left_at_default: set[tuple[int, str]] = set()


def record_default(args: Arguments, flag: str) -> None:
    """Remember that the user did not give `flag`. Call this before upstream fills in its default."""
    key = (id(args), flag)
    _flags_left_at_default.add(key)
    weakref.finalize(args, _flags_left_at_default.discard, key)  # Python may reuse the id for another object


def is_default(args: Arguments, flag: str) -> bool:
    """Tell whether `record_default` was called for this flag."""
    return (id(args), flag) in _flags_left_at_default
