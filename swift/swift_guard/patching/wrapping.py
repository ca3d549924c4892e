"""Route the calls of one upstream function through the wrappers that patches declare for it."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from swift_guard.patching import events, order
from swift_guard.patching.listening import Listener, Listeners

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# On a patched function: the wraps that its calls go through. functools.wraps copies it to other people's wrappers.
_APPLIED = '_swift_guard_wraps'


class Owner(Protocol):
    """The patch that declares a wrap."""

    name: str

    def enabled(self) -> bool: ...
    def turned_on(self) -> bool: ...
    def withdraw(self, reason: str) -> None: ...


@dataclass(eq=False)
class Wrap:
    """One wrapper or listener, and the upstream function that it is for."""

    owner: Owner
    target: str
    wrapper: Callable[..., object]
    without_setting: bool = False  # an opt-in patch runs this wrapper even when its setting is off
    listener: Listener | None = None  # if set, the wrapper is the one that announces this listener's event

    @property
    def module(self) -> str:
        return self.target.partition(':')[0]

    def runs(self) -> bool:
        """Whether a call made now goes through this wrapper."""
        if self.listener and not self.listener.is_active():
            return False
        return (self.without_setting or self.owner.turned_on()) and self.owner.enabled()

    def in_place(self) -> bool:
        """Whether the imported target still leads to this wrapper."""
        try:
            _, _, found = _locate(sys.modules[self.module], self.target)
        except (KeyError, AttributeError):
            return False
        return self in getattr(_plain_function(found), _APPLIED, ())

    def mismatch(self, actual: list[str]) -> str | None:
        """Describe how the target's parameter names differ from the wrapper's, or return None."""
        own_parameters = 2 if self.listener else 1  # `listeners` and `original`
        declared = list(inspect.signature(self.wrapper).parameters.values())[own_parameters:]
        expected = [parameter.name for parameter in declared if parameter.kind not in _VARIADIC]
        open_ended = len(expected) < len(declared)
        compared = actual[: len(expected)] if open_ended else actual
        if compared == expected:
            return None
        return f'its parameters are ({", ".join(actual)}), not ({", ".join(expected)})'


def _locate(module: ModuleType, target: str) -> tuple[Any, str, Any]:
    """Return the object that holds the target, the target's name in it, and the target."""
    *path, attribute = target.partition(':')[2].split('.')
    holder = functools.reduce(getattr, path, module)
    return holder, attribute, inspect.getattr_static(holder, attribute)


def _plain_function(found: Any) -> Any:
    return found.__func__ if isinstance(found, (staticmethod, classmethod)) else found


def _obstacle(module: ModuleType, wrap: Wrap) -> str | None:
    """Check the imported target. Its source was checked before, but another library may have replaced it since."""
    try:
        original = _plain_function(_locate(module, wrap.target)[2])
    except AttributeError:
        return f'{wrap.target} does not exist'
    if not callable(original):
        return f'{wrap.target} is not a function'
    mismatch = wrap.mismatch(list(inspect.signature(original).parameters))
    return mismatch and f'{wrap.target}: {mismatch}'


def install(module: ModuleType, wraps: Sequence[Wrap]) -> None:
    """Apply the wraps that are not yet in place. A wrap that cannot be applied withdraws its patch."""
    by_target: dict[str, list[Wrap]] = {}
    for wrap in wraps:
        if obstacle := _obstacle(module, wrap):
            wrap.owner.withdraw(obstacle)
        else:
            by_target.setdefault(wrap.target, []).append(wrap)
    for target, of_this_target in by_target.items():
        _replace(module, target, of_this_target)


def _outermost_first(wraps: list[Wrap], names: tuple[str, ...]) -> list[Wrap]:
    return sorted(wraps, key=lambda wrap: order.position(names, wrap.owner.name))


def _layers(target: str, wraps: list[Wrap]) -> list[list[Wrap]]:
    """Arrange the wraps of one target, innermost first. A layer is one wrapper, or all listeners of one event."""
    layers = []
    for event in events.ALL:
        listening = [wrap for wrap in wraps if wrap.listener and wrap.listener.moment.event is event]
        if listening:
            layers.append(_outermost_first(listening, order.OF_EVENTS.get(event.name, ())))
    # Among those that the list does not name, the one that was given first is innermost.
    wrappers = [wrap for wrap in reversed(wraps) if not wrap.listener]
    layers += [[wrap] for wrap in _outermost_first(wrappers, order.OF_TARGETS.get(target, ()))]
    return layers[::-1]


def _around(call: Callable[..., object], layer: list[Wrap]) -> Callable[..., object]:
    running = [wrap for wrap in layer if wrap.runs()]
    if not running:
        return call
    listeners = [wrap.listener for wrap in running if wrap.listener]
    if listeners:
        return functools.partial(running[0].wrapper, Listeners(listeners), call)
    return functools.partial(running[0].wrapper, call)


def _replace(module: ModuleType, target: str, wraps: list[Wrap]) -> None:
    holder, attribute, found = _locate(module, target)
    original = _plain_function(found)
    applied = getattr(original, _APPLIED, ())
    new = [wrap for wrap in wraps if wrap not in applied]
    if not new:
        return
    layers = _layers(target, new)

    # One function serves all patches, so a patch that is off at the time of a call adds no stack frame.
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return functools.reduce(_around, layers, original)(*args, **kwargs)

    vars(patched)[_APPLIED] = (*applied, *new)
    setattr(holder, attribute, patched if found is original else type(found)(patched))
