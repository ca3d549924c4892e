"""What a patch says about itself, and the hooks through which it acts."""

import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, cached_property
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from swift_guard import settings
from swift_guard.log import logger, warn_once
from swift_guard.patching import compatibility, names, profiles, route, tested
from swift_guard.patching.listening import Event, Listener, Moment, Observer, check_shape
from swift_guard.patching.names import Names, spelled_out
from swift_guard.patching.versions import MS_SWIFT, Versions, installed_version
from swift_guard.patching.wrapping import Wrap

F = TypeVar('F', bound=Callable[..., object])
MEMBERS_FILE = Path(__file__).with_name('members_read.json')


@cache
def _members_read() -> dict[str, Names]:
    """The flags and the trainer's members that each patch reads. `make docs` collects them from our source."""
    return json.loads(MEMBERS_FILE.read_bytes())['members']


@dataclass(eq=False)
class Alternatives:
    """Wrappers for one place in upstream, which releases name or call differently. The first that matches is used."""

    owner: 'Hooks'
    optional: bool = False  # some releases have no such place, and need no wrapper there
    candidates: list[Wrap] = field(default_factory=list)

    def wraps(self, *targets: str, without_setting: bool = False) -> Callable[[F], F]:
        """Offer the decorated wrapper for each of these targets, in this order."""

        def declare(wrapper: F) -> F:
            self.candidates += [Wrap(self.owner, target, wrapper, without_setting) for target in targets]
            return wrapper

        return declare

    @cached_property
    def chosen(self) -> Wrap | None:
        return next((wrap for wrap in self.candidates if not compatibility.of_wrap(wrap)), None)

    def incompatibility(self) -> str | None:
        if self.chosen:
            return None
        present = [wrap for wrap in self.candidates if names.exists(wrap.target)]
        if self.optional and not present:
            return None
        return compatibility.of_wrap((present or self.candidates)[0])


@dataclass(eq=False)
class Hooks:
    """A named set of changes to upstream. A module name may end in `.*` to cover every submodule."""

    name: str = ''  # a patch gets its own from the list in `patches`
    _: KW_ONLY
    swaps: Names = field(default_factory=dict)
    needs: Names = field(default_factory=dict)
    calls: Names = field(default_factory=dict)  # an upstream function -> what it must call for a swap to take effect
    libraries: tuple[Versions, ...] = ()  # for what a library's source does not show, such as an option's meaning
    before_ms_swift: bool = False  # acts even if the program has not imported ms-swift
    places: list[Alternatives] = field(default_factory=list, init=False)
    before: list[tuple[str, Callable[[], None]]] = field(default_factory=list, init=False)
    after: list[tuple[str, Callable[[ModuleType], None]]] = field(default_factory=list, init=False)
    providers: list[tuple[str, Callable[[str], ModuleSpec | None]]] = field(default_factory=list, init=False)
    observers: list[Listener | Observer] = field(default_factory=list, init=False)
    when_observer_fails: Callable[[], None] | None = None  # puts the rest of the patch into a safe state
    observer_failed: bool = field(default=False, init=False)
    withdrawn: str | None = field(default=None, init=False)  # why it is off for the rest of this process
    _incompatibilities: list[str] | None = field(default=None, init=False)

    def enabled(self) -> bool:
        """Whether these hooks may run in this process."""
        return not self.withdrawn and not self.incompatibilities()

    def turned_on(self) -> bool:
        return True

    def withdraw(self, reason: str) -> None:
        """Turn all of these hooks off, because one of them could not be applied."""
        self.withdrawn = f'It cannot be applied: {reason}.'
        warn_once(f'{self.name} is off. {self.withdrawn}')

    def can_observe(self) -> bool:
        return not self.observer_failed

    def stop_observing(self, error: Exception) -> None:
        """Turn off all observers of these hooks, because the others may rely on the one that has failed."""
        if self.observer_failed:
            return
        self.observer_failed = True
        logger.warning(
            f'{self.name} has failed, and stops watching this process. The job goes on. Please report this error, '
            f'and set SWIFT_GUARD_DISABLE={self.name} if it recurs.',
            exc_info=error,
        )
        if self.when_observer_fails:
            self.when_observer_fails()

    def miss_import(self, module: str) -> None:
        """Stay off from here on. Otherwise a later change of settings would turn on only some of the hooks."""
        self.withdrawn = self.withdrawn or f'It was off when {module} was imported.'

    @property
    def wrapped(self) -> list[Wrap]:
        """Every declared wrap, including the alternatives for other releases."""
        return [wrap for place in self.places for wrap in place.candidates]

    def chosen_wraps(self) -> list[Wrap]:
        """The wraps that match the installed releases."""
        return [place.chosen for place in self.places if place.chosen]

    def hooked_modules(self) -> list[str]:
        return [module for module, _ in (*self.providers, *self.before, *self.after)]

    def targets(self) -> list[str]:
        """The modules that these hooks change at import, and the functions that they wrap."""
        modules = [module.removesuffix('?') for module in self.hooked_modules()]
        return list(dict.fromkeys([*modules, *(wrap.target for wrap in self.wrapped if not wrap.listener)]))

    def events(self) -> list[Event[Any]]:
        """The events that these hooks listen to."""
        return list(dict.fromkeys(wrap.listener.moment.event for wrap in self.wrapped if wrap.listener))

    def watched_modules(self) -> list[str]:
        """The modules at whose import these hooks have something to do."""
        modules = [module.removesuffix('?') for module in self.hooked_modules()]
        return list(dict.fromkeys([*modules, *(wrap.module for wrap in self.wrapped)]))

    def members_read(self) -> list[str]:
        return spelled_out(_members_read().get(self.name, {}))

    def required_names(self) -> list[str]:
        """The names, other than wrapped functions, that upstream must have."""
        # A hook on another package's module may wait for one that only some releases have.
        modules = [module for module in self.hooked_modules() if module.startswith('swift.')]
        declared = [*modules, *spelled_out(self.swaps), *spelled_out(self.needs), *self.members_read()]
        declared += [name for event in self.events() for name in spelled_out(event.needs)]
        return [name for name in dict.fromkeys(declared) if not name.endswith('?')]

    def incompatibilities(self) -> list[str]:
        """What the installed source lacks of all that is declared here."""
        if self._incompatibilities is None:
            found = [place.incompatibility() for place in self.places]
            found += [compatibility.of_name(name) for name in self.required_names()]
            found += [compatibility.of_calls(function, called) for function, called in self.calls.items()]
            found += [compatibility.of_library(library) for library in self.libraries]
            self._incompatibilities = list(dict.fromkeys(filter(None, found)))
        return self._incompatibilities

    def check_again(self) -> None:
        """Forget what was found in upstream's source, after the import path has changed."""
        self._incompatibilities = None
        for place in self.places:
            vars(place).pop('chosen', None)

    def wraps(self, *targets: str, without_setting: bool = False) -> Callable[[F], F]:
        """Route calls of each `module:Class.function` through `wrapper(original, ...)`.

        The parameters that the wrapper names after `original` must be upstream's, in upstream's order.
        A target that ends in `?` is wrapped only where it exists.
        """

        def declare(wrapper: F) -> F:
            for target in targets:
                place = self.first_of(optional=target.endswith('?'))
                place.wraps(target.removesuffix('?'), without_setting=without_setting)(wrapper)
            return wrapper

        return declare

    def acts(self, moment: Moment, *, without_setting: bool = False) -> Callable[[F], F]:
        """Call `function(record)` at this moment of an event. The function may change the job, or stop it."""
        return self._listening(moment, only_observes=False, without_setting=without_setting)

    def observes(self, moment: Moment) -> Callable[[F], F]:
        """Call `function(record)` at this moment of an event. An error in the function does not reach the job.

        So the function may stop running on one rank alone, and must not start a collective.
        """
        return self._listening(moment, only_observes=True, without_setting=False)

    def observer(self, function: Callable[..., object]) -> Callable[..., None]:
        """Keep the errors of a function that only watches or warns away from the job, as `observes` does."""
        contained = Observer(self, function)
        self.observers.append(contained)
        return contained

    def _listening(self, moment: Moment, *, only_observes: bool, without_setting: bool) -> Callable[[F], F]:
        def declare(function: F) -> F:
            check_shape(moment, function)
            listener = Listener(self, moment, function, only_observes)
            if only_observes:
                self.observers.append(listener)
            for target in moment.event.targets:
                wrap = Wrap(self, target, moment.event.announce, without_setting, listener)
                self.first_of().candidates.append(wrap)
            return function

        return declare

    def first_of(self, *, optional: bool = False) -> Alternatives:
        """Start a list of alternative wrappers, for a function that has moved or changed between releases."""
        self.places.append(Alternatives(self, optional))
        return self.places[-1]

    def before_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook()` just before each module runs."""
        return _appending(self.before, modules)

    def after_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook(module)` as soon as each module has run, before anyone can bind its names."""
        return _appending(self.after, modules)

    def provides(self, *modules: str) -> Callable[[F], F]:
        """Ask `hook(name)` for each module's spec. None leaves the search to Python."""
        return _appending(self.providers, modules)


class LenientHooks(Hooks):
    """Hooks that do not depend on each other. Each is applied where upstream has its target."""

    def enabled(self) -> bool:
        return True

    def withdraw(self, reason: str) -> None:
        warn_once(f'A part of {self.name} cannot be applied: {reason}.')


def _appending(hooks: list[Any], modules: tuple[str, ...]) -> Callable[[F], F]:
    def declare(hook: F) -> F:
        hooks.extend((module, hook) for module in modules)
        return hook

    return declare


@dataclass(eq=False, kw_only=True)
class Patch(Hooks):
    """Hooks that fix one fault, and that a user can switch off by name."""

    group: profiles.Group
    fault: str
    retire_when: str
    # What an operator must know. docs/effects.md is generated from these three.
    stops_job: str | None = None  # when it stops a job
    deletes: str | None = None  # which files it deletes
    changes_numbers: str | None = None  # which results it changes
    # A function of upstream -> how its calls, arguments or results differ for a plugin. It is on the same page.
    contract: dict[str, str] = field(default_factory=dict)
    report: str | None = None
    versions: Versions = MS_SWIFT  # the releases that are known to have the fault
    # For a patch that changes numbers: the faulty functions. Their digests, not `versions`, decide where it applies.
    fault_in: Names = field(default_factory=dict)
    # For a patch that restores something that a release has removed: it applies only where these names are missing.
    restores: Names = field(default_factory=dict)
    # These three map the name of another patch to the reason.
    requires: dict[str, str] = field(default_factory=dict)  # without these, it is off
    some_jobs_require: dict[str, str] = field(default_factory=dict)  # without these, it steps aside in some jobs
    helped_by: dict[str, str] = field(default_factory=dict)  # without these, it does less
    setting: tuple[settings.Setting[Any], str] | None = None  # with the value that turns it on, or N for any but 0
    tuned_by: tuple[settings.Setting[Any], ...] = ()  # settings that have no effect without this patch
    required_by: list['Patch'] = field(default_factory=list, init=False, repr=False)
    _has_fault: bool | None = field(default=None, init=False)

    def requirements(self) -> list[Hooks]:
        return [named(name) for name in self.requires]

    def can_observe(self) -> bool:
        return super().can_observe() and all(other.can_observe() for other in self.requirements())

    def named_in_disable(self) -> bool:
        return profiles.disabled_by_user(self.name, self.group)

    def requested(self) -> bool:
        """Whether the user has asked for this patch, by its setting or through SWIFT_GUARD_ENABLE."""
        wanted = self.turned_on() if self.setting else profiles.enabled_by_user(self.name, self.group)
        return wanted and not self.named_in_disable()

    def kept_on_by(self) -> 'Patch | None':
        """Return a requested patch that requires this one, directly or through others.

        Only a setting overrides SWIFT_GUARD_DISABLE. SWIFT_GUARD_ENABLE overrides the profile.
        """
        for other in self.required_by:
            keeper = other if other.requested() else other.kept_on_by()
            if keeper and (keeper.setting or not self.named_in_disable()):
                return keeper
        return None

    def switched_off(self) -> bool:
        """Whether the profile or SWIFT_GUARD_DISABLE leaves this patch out."""
        chosen = not self.named_in_disable() and (profiles.in_profile(self.group) or self.requested())
        return not chosen and not self.kept_on_by()

    def unknown_functions(self) -> list[str]:
        """The functions of `fault_in` that differ from those in which the fault was shown."""
        places = (names.place_of(name) or name for name in spelled_out(self.fault_in))
        return [function for function in places if not tested.has_known_fault(self.name, function)]

    def has_fault(self) -> bool:
        """Whether the installed code is known to have the fault."""
        if self._has_fault is None:
            if self.fault_in:
                self._has_fault = not self.unknown_functions()
            elif self.restores:
                installed = installed_version(self.versions.distribution) is not None
                self._has_fault = installed and not all(map(names.exists, spelled_out(self.restores)))
            else:
                self._has_fault = self.versions is MS_SWIFT or self.versions.match()
        return self._has_fault

    def check_again(self) -> None:
        super().check_again()
        self._has_fault = None

    def out_of_scope(self) -> str | None:
        """Say why this process runs an ms-swift that the patches are not for."""
        return None if self.before_ms_swift else route.out_of_scope()

    def enabled(self) -> bool:
        if self.switched_off() or self.out_of_scope():
            return False
        return self.has_fault() and super().enabled() and all(other.enabled() for other in self.requirements())

    def turned_on(self) -> bool:
        """False only for an opt-in patch whose setting is off."""
        if not self.setting:
            return True
        setting, value = self.setting
        return bool(setting.get()) if value == 'N' else setting.get() == setting.parse(value)

    def is_on(self) -> bool:
        return self.turned_on() and self.enabled()


_BY_NAME: dict[str, Hooks] = {}


def register(hook_sets: Iterable[Hooks]) -> None:
    """Make these hooks known by name, which is how patches refer to each other."""
    _BY_NAME.update({hooks.name: hooks for hooks in hook_sets})
    for patch in registered_patches():
        for other in map(named, (*patch.requires, *patch.some_jobs_require)):
            if isinstance(other, Patch) and patch not in other.required_by:
                other.required_by.append(patch)


def named(name: str) -> Hooks:
    return _BY_NAME[name]


def patch_named(name: str) -> Patch:
    patch = named(name)
    assert isinstance(patch, Patch), f'{name} is always on, and is not a patch'
    return patch


def registered_patches() -> list[Patch]:
    return [hooks for hooks in _BY_NAME.values() if isinstance(hooks, Patch)]
