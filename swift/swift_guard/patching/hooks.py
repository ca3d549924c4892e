"""`Hooks`: a named set of changes to upstream, with all that those changes need.

`Patch` in declarations.py adds what a user sees and chooses. A few plain `Hooks` are always on.
"""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, cached_property
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from swift_guard.log import logger, warn_once
from swift_guard.patching import compatibility, names
from swift_guard.patching.listening import Event, Listener, Moment, Observer, check_shape
from swift_guard.patching.names import Names, spelled_out
from swift_guard.patching.versions import Versions
from swift_guard.patching.wrapping import Wrap

F = TypeVar('F', bound=Callable[..., object])
# The flags and the trainer's members that each patch reads. `make docs` collects them from our own source.
MEMBERS_FILE = Path(__file__).with_name('members_read.json')


@cache
def _members_read() -> dict[str, Names]:
    return json.loads(MEMBERS_FILE.read_bytes())['members']


def _unique(items: list[Any]) -> list[Any]:
    """Remove repeated items, and keep the order."""
    return list(dict.fromkeys(items))


@dataclass(eq=False)
class Alternatives:
    """Wrappers for one function whose name or parameters differ between releases. The first that matches is used."""

    owner: 'Hooks'
    optional: bool = False  # some releases have no such function, and need no wrapper
    dispensable: bool = False  # the owner's other hooks run even if no candidate matches, for whatever reason
    candidates: list[Wrap] = field(default_factory=list)

    def wraps(self, *targets: str, without_setting: bool = False) -> Callable[[F], F]:
        """Offer the decorated wrapper for each of these targets, in this order."""

        def declare(wrapper: F) -> F:
            for target in targets:
                self.candidates.append(Wrap(self.owner, target, wrapper, without_setting))
            return wrapper

        return declare

    @cached_property
    def chosen(self) -> Wrap | None:
        """The first candidate that matches the installed source, if there is one."""
        for wrap in self.candidates:
            if compatibility.of_wrap(wrap) is None:
                return wrap
        return None

    def incompatibility(self) -> str | None:
        """Say why no candidate matches. Return None if one does, or if none is needed."""
        if self.chosen or self.dispensable:
            return None
        # A target that exists with other parameters explains more than one that is missing.
        for wrap in self.candidates:
            if names.exists(wrap.target):
                return compatibility.of_wrap(wrap)
        if self.optional:
            return None
        return compatibility.of_wrap(self.candidates[0])


@dataclass(eq=False)
class Hooks:
    """A named set of changes to upstream. They are applied together or not at all.

    The decorators `wraps`, `acts`, `observes`, `before_import`, `after_import` and `provides` add the changes. A module
    name may end in `.*` to cover every submodule.
    """

    name: str = ''  # a patch gets its name from the catalogue, when it is loaded
    _: KW_ONLY
    swaps: Names = field(default_factory=dict)  # upstream's names that these hooks replace
    needs: Names = field(default_factory=dict)  # upstream's other names that they use
    calls: Names = field(default_factory=dict)  # an upstream function -> what it must call for a swap to take effect
    libraries: tuple[Versions, ...] = ()  # for what a library's source does not show, such as an option's meaning
    before_ms_swift: bool = False  # act even if the program has not imported ms-swift
    when_observer_fails: Callable[[], None] | None = None  # puts the rest of the patch into a safe state

    # The decorators fill these lists. Each import hook is stored with its module's name.
    places: list[Alternatives] = field(default_factory=list, init=False)
    before: list[tuple[str, Callable[[], None]]] = field(default_factory=list, init=False)
    after: list[tuple[str, Callable[[ModuleType], None]]] = field(default_factory=list, init=False)
    providers: list[tuple[str, Callable[[str], ModuleSpec | None]]] = field(default_factory=list, init=False)
    observers: list[Listener | Observer] = field(default_factory=list, init=False)

    observer_failed: bool = field(default=False, init=False)
    withdrawn: str | None = field(default=None, init=False)  # why these hooks are off for the rest of this process
    _incompatibilities: list[str] | None = field(default=None, init=False)

    # Declaring changes

    def wraps(self, *targets: str, without_setting: bool = False) -> Callable[[F], F]:
        """Route calls of each `module:Class.function` through `wrapper(original, ...)`.

        The parameters that the wrapper names after `original` must be upstream's, in upstream's order. A target that
        ends in `?` is wrapped only where it exists. An opt-in patch's wrapper runs only while its setting is on, unless
        `without_setting` is given.
        """

        def declare(wrapper: F) -> F:
            for target in targets:
                place = self.first_of(optional=target.endswith('?'))
                place.wraps(target.removesuffix('?'), without_setting=without_setting)(wrapper)
            return wrapper

        return declare

    def first_of(self, *, optional: bool = False) -> Alternatives:
        """Start a list of alternative wrappers, for a function that has moved or changed between releases."""
        place = Alternatives(self, optional)
        self.places.append(place)
        return place

    def acts(self, moment: Moment, *, without_setting: bool = False) -> Callable[[F], F]:
        """Call `function(record)` at this moment of an event. The function may change the job, or stop it."""
        return self._listening(moment, only_observes=False, without_setting=without_setting)

    def observes(self, moment: Moment, *, dispensable: bool = False) -> Callable[[F], F]:
        """Call `function(record)` at this moment of an event. An error in the function does not reach the job.

        After such an error the function no longer runs on that one rank, so it must never start a collective. With
        `dispensable`, a release that lacks the event loses only this function, and keeps the other hooks.
        """
        return self._listening(moment, only_observes=True, without_setting=False, dispensable=dispensable)

    def observer(self, function: Callable[..., object]) -> Callable[..., None]:
        """Wrap a function that only watches or warns, so that its errors are logged and do not stop the job."""
        contained = Observer(self, function)
        self.observers.append(contained)
        return contained

    def before_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook()` just before each module runs."""
        return _adding_to(self.before, modules)

    def after_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook(module)` as soon as each module has run, before another module can import a name from it."""
        return _adding_to(self.after, modules)

    def provides(self, *modules: str) -> Callable[[F], F]:
        """Ask `hook(name)` for each module's spec. If the hook returns None, Python searches as usual."""
        return _adding_to(self.providers, modules)

    def _listening(
        self, moment: Moment, *, only_observes: bool, without_setting: bool, dispensable: bool = False
    ) -> Callable[[F], F]:
        """Return a decorator that adds a listener, with a wrap for each of the event's functions."""

        def declare(function: F) -> F:
            check_shape(moment, function)
            listener = Listener(self, moment, function, only_observes)
            if only_observes:
                self.observers.append(listener)
            for target in moment.event.targets:
                wrap = Wrap(self, target, moment.event.announce, without_setting, listener)
                self.places.append(Alternatives(self, dispensable=dispensable, candidates=[wrap]))
            return function

        return declare

    # What has been declared

    @property
    def wrapped(self) -> list[Wrap]:
        """Every declared wrap, including the alternatives for other releases."""
        wraps = []
        for place in self.places:
            wraps += place.candidates
        return wraps

    def chosen_wraps(self) -> list[Wrap]:
        """Return the wraps that match the installed releases."""
        return [place.chosen for place in self.places if place.chosen]

    def hooked_modules(self) -> list[str]:
        """Return the modules that have an import hook. An optional module keeps its `?`."""
        return [module for module, _ in (*self.providers, *self.before, *self.after)]

    def targets(self) -> list[str]:
        """Return the modules that these hooks change at import, and the functions that they wrap directly."""
        modules = [module.removesuffix('?') for module in self.hooked_modules()]
        functions = [wrap.target for wrap in self.wrapped if not wrap.listener]
        return _unique(modules + functions)

    def events(self) -> list[Event[Any]]:
        """Return the events that these hooks listen to."""
        return _unique([wrap.listener.moment.event for wrap in self.wrapped if wrap.listener])

    def watched_modules(self) -> list[str]:
        """Return the modules at whose import these hooks have something to do."""
        modules = [module.removesuffix('?') for module in self.hooked_modules()]
        return _unique(modules + [wrap.module for wrap in self.wrapped])

    def members_read(self) -> list[str]:
        """Return the full names of the flags and the trainer's members that these hooks read."""
        return spelled_out(_members_read().get(self.name, {}))

    def required_names(self) -> list[str]:
        """Return the names, other than wrapped functions, that upstream must have."""
        # Only ms-swift's modules are required. A hook on another package's module just waits for it to be imported.
        declared = [module for module in self.hooked_modules() if module.startswith('swift.')]
        declared += spelled_out(self.swaps)
        declared += spelled_out(self.needs)
        declared += self.members_read()
        for event in self.events():
            declared += spelled_out(event.needs)
        return [name for name in _unique(declared) if not name.endswith('?')]

    # Whether the hooks may run

    def enabled(self) -> bool:
        """Return whether these hooks may run in this process."""
        return not self.withdrawn and not self.incompatibilities()

    def turned_on(self) -> bool:
        """Return True. Only an opt-in `Patch` has a setting that can be off."""
        return True

    def incompatibilities(self) -> list[str]:
        """Describe each name, call or library that these hooks need and do not find. The result is cached."""
        if self._incompatibilities is None:
            answers = [place.incompatibility() for place in self.places]
            answers += [compatibility.of_name(name) for name in self.required_names()]
            answers += [compatibility.of_calls(function, called) for function, called in self.calls.items()]
            answers += [compatibility.of_library(library) for library in self.libraries]
            self._incompatibilities = _unique([answer for answer in answers if answer])
        return self._incompatibilities

    def check_again(self) -> None:
        """Forget what was found in upstream's source. Call this after the import path has changed."""
        self._incompatibilities = None
        for place in self.places:
            vars(place).pop('chosen', None)  # clears the cached property

    def withdraw(self, reason: str) -> None:
        """Turn all of these hooks off, because one of them could not be applied."""
        self.withdrawn = f'The patch cannot be applied: {reason}.'
        warn_once(f'{self.name} is off. {self.withdrawn} Another library may have replaced that function.')

    def miss_import(self, module: str) -> None:
        """Keep these hooks off for good, because they were off when one of their modules was imported.

        Otherwise a later change of the settings would turn on only the hooks of the other modules.
        """
        if not self.withdrawn:
            self.withdrawn = f'The patch was off when {module} was imported.'

    def can_observe(self) -> bool:
        return not self.observer_failed

    def stop_observing(self, error: Exception) -> None:
        """Turn off all observers of these hooks, because the others may rely on the one that has failed."""
        if self.observer_failed:
            return
        self.observer_failed = True
        logger.warning(
            f'{self.name} has failed, and stops watching this process. The job goes on. {self.advice_on_failure()}',
            exc_info=error,
        )
        if self.when_observer_fails:
            self.when_observer_fails()

    def advice_on_failure(self) -> str:
        return 'Please report this error.'


class LenientHooks(Hooks):
    """Hooks that do not depend on each other. Each one is applied wherever upstream has its target."""

    def enabled(self) -> bool:
        return True

    def withdraw(self, reason: str) -> None:
        warn_once(
            f'A part of {self.name} cannot be applied: {reason}. swift-guard leaves that function unpatched. '
            'If the job then fails, please report this warning.'
        )


def _adding_to(import_hooks: list[Any], modules: tuple[str, ...]) -> Callable[[F], F]:
    """Return a decorator that adds its function to this list, once for each module."""

    def declare(hook: F) -> F:
        for module in modules:
            import_hooks.append((module, hook))
        return hook

    return declare
