"""Call the patches that listen to an event, and keep an observer's errors away from the job.

A listener either acts or observes. One that acts may change the job or stop it. An observer only watches: if it raises,
the error is logged, its patch stops observing, and the job goes on.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from swift_guard.patching.names import Names

Record = TypeVar('Record')
When = Literal['before', 'after', 'during']


class Owner(Protocol):
    """The patch that declares a listener."""

    def can_observe(self) -> bool: ...
    def stop_observing(self, error: Exception) -> None: ...


@dataclass(eq=False)
class Event(Generic[Record]):
    """A named point in a job, such as a step or a save. Its listeners get a `Record` that describes the call."""

    name: str
    meaning: str  # for the manual
    targets: tuple[str, ...]  # upstream's functions that are wrapped for this event
    announce: Callable[..., object]  # their wrapper: `announce(listeners, original, ...)`
    needs: Names = field(default_factory=dict)  # upstream's other names that the wrapper or the record uses

    @property
    def before(self) -> 'Moment':
        """The moment before upstream's function is called."""
        return Moment(self, 'before')

    @property
    def after(self) -> 'Moment':
        """The moment after upstream's function has returned. The listener is not called if that function raises."""
        return Moment(self, 'after')

    @property
    def during(self) -> 'Moment':
        """The entire call. The listener is a generator that yields once, and upstream's function runs at the yield."""
        return Moment(self, 'during')


class Moment(NamedTuple):
    """When a listener is called, such as `events.STEP.after`."""

    event: Event[Any]
    when: When


@dataclass(eq=False)
class Listener:
    """One function of a patch, and the moment at which it is called."""

    owner: Owner
    moment: Moment
    function: Callable[..., Any]
    only_observes: bool

    def is_active(self) -> bool:
        """Return False for an observer whose patch has stopped observing."""
        return not self.only_observes or self.owner.can_observe()

    def around(self, record: object) -> AbstractContextManager[object]:
        """Return a context manager that calls this listener at its moment, around upstream's function."""
        context = _CONTEXTS[self.moment.when](self.function, record)
        if self.only_observes:
            return _Contained(self.owner, context)
        return context


@contextlib.contextmanager
def _before(function: Callable[[object], None], record: object) -> Iterator[None]:
    function(record)
    yield


@contextlib.contextmanager
def _after(function: Callable[[object], None], record: object) -> Iterator[None]:
    yield
    function(record)


def _during(function: Callable[[object], Iterator[None]], record: object) -> AbstractContextManager[None]:
    return contextlib.contextmanager(function)(record)


_CONTEXTS: dict[When, Callable[[Any, object], AbstractContextManager[None]]] = {
    'before': _before,
    'after': _after,
    'during': _during,
}


def check_shape(moment: Moment, function: Callable[..., object]) -> None:
    """Raise if a `during` listener is not a generator, or if a `before` or `after` listener is one."""
    if inspect.isgeneratorfunction(function) != (moment.when == 'during'):
        raise TypeError(f'{function.__name__} must be a generator if, and only if, it listens `during` its event.')


class _Contained:
    """A context manager that catches an observer's errors, and never lets it suppress an error of the job."""

    def __init__(self, owner: Owner, context: AbstractContextManager[None]) -> None:
        self._owner = owner
        self._context = context
        self._entered = False

    def __enter__(self) -> None:
        # An earlier observer of the same patch may have failed within this very call.
        if not self._owner.can_observe():
            return
        try:
            self._context.__enter__()
        except Exception as error:
            self._owner.stop_observing(error)
        else:
            self._entered = True

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._entered:
            return
        try:
            # The result is dropped on purpose: a true value would suppress the job's error.
            self._context.__exit__(kind, raised, traceback)
        except Exception as error:
            self._owner.stop_observing(error)


class Listeners:
    """The listeners of one event that are on, outermost first."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners

    def told_of(self, record: object) -> ExitStack:
        """Enter each listener's context, and return them as one. The caller runs upstream's function in it."""
        with ExitStack() as stack:
            for listener in self._listeners:
                stack.enter_context(listener.around(record))
            # If a listener has raised, the `with` block has already left the contexts of those before it.
            return stack.pop_all()


@dataclass(eq=False)
class Observer:
    """A function that only watches, and that is called by its patch or by torch, not by an event."""

    owner: Owner
    function: Callable[..., object]

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: object, **kwargs: object) -> None:
        if not self.owner.can_observe():
            return
        try:
            self.function(*args, **kwargs)
        except Exception as error:
            self.owner.stop_observing(error)
