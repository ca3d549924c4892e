"""Route the calls of one upstream function through the wrappers that patches declare for it.

The function is replaced once, however many patches wrap it. At each call, the replacement nests the wrappers of the
patches that are on at that moment.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from swift_guard.patching import events, order
from swift_guard.patching.listening import Listener, Listeners

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# An attribute of a patched function: the wraps that its calls go through. `functools.wraps` copies it to a plugin's
# wrapper around ours, so we can see that ours is still underneath.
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
    target: str  # `module:function` or `module:Class.function`
    wrapper: Callable[..., object]
    without_setting: bool = False  # an opt-in patch runs this wrapper even when its setting is off
    listener: Listener | None = None  # if set, the wrapper is the one that announces this listener's event

    @property
    def module(self) -> str:
        return self.target.partition(':')[0]

    def runs(self) -> bool:
        """Return whether a call made now goes through this wrapper."""
        if self.listener and not self.listener.is_active():
            return False
        return (self.without_setting or self.owner.turned_on()) and self.owner.enabled()

    def in_place(self) -> bool:
        """Return whether this wrapper is still installed on the upstream function. A library may have replaced it."""
        try:
            current = _locate(sys.modules[self.module], self.target).value
        except (KeyError, AttributeError):
            return False
        return self in getattr(_plain_function(current), _APPLIED, ())

    def mismatch(self, actual: list[str]) -> str | None:
        """Describe how the target's parameter names differ from the wrapper's, or return None."""
        # Upstream's parameters follow `original`. An event's wrapper takes `listeners` before that.
        own_parameters = 2 if self.listener else 1
        declared = list(inspect.signature(self.wrapper).parameters.values())[own_parameters:]
        expected = [parameter.name for parameter in declared if parameter.kind not in _VARIADIC]
        if actual == expected:
            return None
        accepts_more = len(expected) < len(declared)  # it ends in *args or **kwargs
        if accepts_more and actual[: len(expected)] == expected:
            return None
        return f'its parameters are ({", ".join(actual)}), not ({", ".join(expected)})'


class _Location(NamedTuple):
    """Where an imported target is stored."""

    holder: Any  # the module or class
    attribute: str
    value: Any  # as stored, so a static method is still a `staticmethod` object


def _locate(module: ModuleType, target: str) -> _Location:
    *classes, attribute = target.partition(':')[2].split('.')
    holder: Any = module
    for name in classes:
        holder = getattr(holder, name)
    return _Location(holder, attribute, inspect.getattr_static(holder, attribute))


def _plain_function(value: Any) -> Any:
    if isinstance(value, (staticmethod, classmethod)):
        return value.__func__
    return value


def install(module: ModuleType, wraps: Sequence[Wrap]) -> None:
    """Apply the wraps that are not yet in place. A wrap that cannot be applied turns off its entire patch."""
    wraps_by_target: dict[str, list[Wrap]] = {}
    for wrap in wraps:
        obstacle = _obstacle(module, wrap)
        if obstacle:
            wrap.owner.withdraw(obstacle)
        else:
            wraps_by_target.setdefault(wrap.target, []).append(wrap)
    for target, target_wraps in wraps_by_target.items():
        _replace(module, target, target_wraps)


def _obstacle(module: ModuleType, wrap: Wrap) -> str | None:
    """Say why an imported target cannot be wrapped, or return None.

    The target's source was checked before, but another library may have replaced the function since.
    """
    try:
        original = _plain_function(_locate(module, wrap.target).value)
    except AttributeError:
        return f'{wrap.target} does not exist'
    if not callable(original):
        return f'{wrap.target} is not a function'
    mismatch = wrap.mismatch(list(inspect.signature(original).parameters))
    if mismatch:
        return f'{wrap.target}: {mismatch}'
    return None


def _replace(module: ModuleType, target: str, wraps: list[Wrap]) -> None:
    """Replace the target with a function that calls it through these wraps."""
    holder, attribute, stored = _locate(module, target)
    original = _plain_function(stored)
    applied = getattr(original, _APPLIED, ())
    new_wraps = [wrap for wrap in wraps if wrap not in applied]
    if not new_wraps:
        return
    layers = _layers(target, new_wraps)

    # One function serves all patches, so a patch that is off at the time of a call adds no stack frame.
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        call = original
        for layer in layers:
            call = _around(call, layer)
        return call(*args, **kwargs)

    vars(patched)[_APPLIED] = (*applied, *new_wraps)
    if stored is original:
        setattr(holder, attribute, patched)
    else:  # a staticmethod or classmethod stays one
        setattr(holder, attribute, type(stored)(patched))


def _layers(target: str, wraps: list[Wrap]) -> list[list[Wrap]]:
    """Arrange the wraps of one target, innermost first. A layer is one wrapper, or all listeners of one event."""
    outermost_first = []
    for event in events.ALL:
        listening = [wrap for wrap in wraps if wrap.listener and wrap.listener.moment.event is event]
        if listening:
            outermost_first.append(_sorted(listening, order.OF_EVENTS.get(event.name, ())))
    # The sort is stable. So among the wrappers that order.py does not list, the one that was given first is innermost.
    wrappers = [wrap for wrap in reversed(wraps) if not wrap.listener]
    for wrap in _sorted(wrappers, order.OF_TARGETS.get(target, ())):
        outermost_first.append([wrap])
    return list(reversed(outermost_first))


def _sorted(wraps: list[Wrap], patch_names: tuple[str, ...]) -> list[Wrap]:
    return sorted(wraps, key=lambda wrap: order.position(patch_names, wrap.owner.name))


def _around(call: Callable[..., object], layer: list[Wrap]) -> Callable[..., object]:
    """Return `call` with this layer around it, or `call` itself if the layer's patches are all off."""
    running = [wrap for wrap in layer if wrap.runs()]
    if not running:
        return call
    wrapper = running[0].wrapper  # all listeners of an event share one wrapper
    listeners = [wrap.listener for wrap in running if wrap.listener]
    if listeners:
        return functools.partial(wrapper, Listeners(listeners), call)
    return functools.partial(wrapper, call)
