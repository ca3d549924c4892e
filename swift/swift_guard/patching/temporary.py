"""Changes that last for one block only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(holder: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes of a module, class or instance, and restore them afterwards."""
    for name in replacements:
        getattr(holder, name)  # never create a missing target
    own = {name: vars(holder).get(name, _ABSENT) for name in replacements}
    for name, value in replacements.items():
        setattr(holder, name, value)
    try:
        yield
    finally:
        for name, value in own.items():
            if value is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, value)


class Overlay:
    """Stands in for a module within one other module, with a few names replaced."""

    def __init__(self, base: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
