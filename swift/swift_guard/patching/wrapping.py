"""Verify one upstream function and route its calls through a wrapper."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from swift_guard.errors import SwiftGuardError

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Owner(Protocol):
    name: str

    def enabled(self) -> bool: ...
    def remedy(self) -> str: ...


@dataclass(eq=False)
class Wrap:
    owner: Owner
    target: str
    wrapper: Callable[..., object]

    @property
    def module(self) -> str:
        return self.target.partition(':')[0]

    def _find(self, module: ModuleType) -> tuple[Any, str, Any]:
        *path, attribute = self.target.partition(':')[2].split('.')
        holder = functools.reduce(getattr, path, module)
        return holder, attribute, inspect.getattr_static(holder, attribute)

    def in_place(self) -> bool:
        try:
            found = self._find(sys.modules[self.module])[2]
        except (KeyError, AttributeError):
            return False
        return self in getattr(getattr(found, '__func__', found), '_swift_guard_wraps', ())

    def apply(self, module: ModuleType) -> None:
        """Wrap the target, unless this wrapper is already somewhere around it."""
        try:
            holder, attribute, found = self._find(module)
        except AttributeError:
            raise self._drifted('it does not exist') from None
        descriptor = type(found) if isinstance(found, (staticmethod, classmethod)) else None
        original = found.__func__ if descriptor else found
        # functools.wraps copies __dict__, so the mark shows through other people's wrappers too.
        applied = getattr(original, '_swift_guard_wraps', ())
        if self in applied:
            return
        if not callable(original):
            raise self._drifted('it is not a function')
        if mismatch := self.mismatch(list(inspect.signature(original).parameters)):
            raise self._drifted(mismatch)

        @functools.wraps(original)
        def patched(*args: object, **kwargs: object) -> object:
            if self.owner.enabled():
                return self.wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        patched.__dict__['_swift_guard_wraps'] = (*applied, self)
        setattr(holder, attribute, descriptor(patched) if descriptor else patched)

    def mismatch(self, actual: list[str]) -> str | None:
        declared = list(inspect.signature(self.wrapper).parameters.values())[1:]
        expected = [parameter.name for parameter in declared if parameter.kind not in _VARIADIC]
        open_ended = len(expected) < len(declared)
        fits = expected == (actual[: len(expected)] if open_ended else actual)
        return None if fits else f'its parameters are ({", ".join(actual)}), not ({", ".join(expected)})'

    def _drifted(self, reason: str) -> SwiftGuardError:
        return SwiftGuardError(f'Patch {self.owner.name} cannot change {self.target}: {reason}. {self.owner.remedy()}')
