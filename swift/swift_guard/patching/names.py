"""How a patch names things in upstream.

A name is `module`, `module:function` or `module:Class.member`. A name that ends in `?` may be missing. A name that
has moved between releases lists its places with `|` between them, newest first.
"""

from importlib import import_module
from typing import Any

from swift_guard.patching import source

# `module` or `module:Class` -> names in it, with spaces between them.
Names = dict[str, str]
_SEPARATOR = '|'


def one_of(*places: str) -> str:
    """Join with `|` the full names that one module, class or function has in different releases."""
    return _SEPARATOR.join(places)


def _in_holder(holder: str, name: str) -> str:
    """Return the full name of something in a module or a class."""
    holder_is_a_class = ':' in holder
    if holder_is_a_class:
        return f'{holder}.{name}'
    return f'{holder}:{name}'


def spelled_out(names: Names) -> list[str]:
    """Turn a declaration such as `{'module': 'a b'}` into full names: `module:a` and `module:b`."""
    full_names = []
    for holders, text in names.items():
        for name in text.split():
            places = [_in_holder(holder, name) for holder in holders.split(_SEPARATOR)]
            full_names.append(one_of(*places))
    return full_names


def place_of(name: str) -> str | None:
    """Return the first of the `|`-separated alternatives in `name` that the installed source has, or None."""
    for place in name.split(_SEPARATOR):
        if source.find(place) is not None:
            return place
    return None


def exists(name: str) -> bool:
    return place_of(name) is not None


def imported(name: str) -> Any:
    """Import and return the object with this name, from wherever the installed release keeps it."""
    module, _, path = (place_of(name) or name).partition(':')
    value = import_module(module)
    if path:
        for attribute in path.split('.'):
            value = getattr(value, attribute)
    return value
