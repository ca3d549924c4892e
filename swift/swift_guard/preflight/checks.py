"""The result of one check, and the error for a job that cannot be checked."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from swift_guard.errors import SwiftGuardError

# A NotChecked has this sentence in its message if its cause is a mistake of ours, and not a known limit.
BUG_NOTICE = 'This is a bug in swift-guard.'


@dataclass
class Check:
    """One entry of a report's `checks`. Programs match on `name` and `status`, and `detail` is free text."""

    name: str
    status: Literal['ok', 'warning', 'fault']
    detail: str


class NotChecked(SwiftGuardError):
    """The job cannot be checked because of a limit of the check. The job itself may be fine."""


def with_errors_as_faults(name: str, run_checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    """Yield the results of `run_checks`. If it raises a SwiftGuardError, yield that as a fault of the check `name`."""
    try:
        yield from run_checks()
    except NotChecked:
        raise
    except SwiftGuardError as error:
        yield Check(name, 'fault', str(error))


def passed(checks: Iterable[Check]) -> bool:
    """Return whether no check found a fault. Warnings do not count."""
    return all(check.status != 'fault' for check in checks)
