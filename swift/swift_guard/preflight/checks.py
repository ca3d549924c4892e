from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from swift_guard.errors import SwiftGuardError


@dataclass
class Check:
    name: str
    status: Literal['ok', 'warning', 'fault']
    detail: str


class NotChecked(SwiftGuardError):
    """The limit is the check's own. It says nothing about the job."""


def attempted(name: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    """A run that fails is that check's fault."""
    try:
        yield from checks()
    except NotChecked:
        raise
    except SwiftGuardError as error:
        yield Check(name, 'fault', str(error))


def passed(checks: Iterable[Check]) -> bool:
    return all(check.status != 'fault' for check in checks)
