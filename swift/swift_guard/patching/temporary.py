"""Changes that last for one block only."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(holder: object, **replacements: object) -> Iterator[None]:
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


@contextmanager
def gc_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Overlay:
    """Stands in for a module or an object in one place, with a few names replaced."""

    def __init__(self, base: Any, **replacements: object) -> None:
        vars(self).update(replacements, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._base(*args, **kwargs)
