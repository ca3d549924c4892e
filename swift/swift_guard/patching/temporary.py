"""Change an object for one block of code, or for one module only."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(holder: object, **replacements: object) -> Iterator[None]:
    """Set attributes of a module, class or instance, and restore them afterwards."""
    for name in replacements:
        # Raise if upstream has renamed the attribute. setattr alone would add a name that nobody reads.
        getattr(holder, name)
    # An inherited attribute is not in `vars`. It is restored by deleting ours.
    previous = {name: vars(holder).get(name, _ABSENT) for name in replacements}
    for name, value in replacements.items():
        setattr(holder, name, value)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _ABSENT:
                delattr(holder, name)
            else:
                setattr(holder, name, value)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the garbage collector off within the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Overlay:
    """A view of a module or an object in which a few names are replaced. The object itself is not changed."""

    def __init__(self, base: Any, **replacements: object) -> None:
        vars(self).update(replacements, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._base(*args, **kwargs)
