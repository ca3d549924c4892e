"""`Patch`: what a patch says about itself, and the rules that decide whether it is on.

A patch is on if all of these hold:

1. The user has not left it out, through the profile or SWIFT_GUARD_DISABLE (`switched_off`).
2. The process runs an ms-swift that the patches are written for (`out_of_scope`).
3. The installed code is known to have the fault (`has_fault`).
4. The installed source has every name that the patch declares (`Hooks.incompatibilities`).
5. The same holds for each patch that it requires.
6. If the patch is opt-in, its setting is on (`turned_on`).

`enabled` checks 1 to 5, and `is_on` checks all six.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from swift_guard import settings
from swift_guard.patching import names, profiles, route, tested
from swift_guard.patching.hooks import Hooks
from swift_guard.patching.names import Names, spelled_out
from swift_guard.patching.versions import MS_SWIFT, OLDEST_SUPPORTED, Versions, installed_version
from swift_guard.patching.wrong_results import Declared, Detector, WrongResult


@dataclass(eq=False, kw_only=True)
class Patch(Hooks):
    """Hooks that fix one fault, and that a user can turn off by name. The manual is generated from these fields."""

    group: profiles.Group
    fault: str  # what goes wrong without the patch
    retire_when: str  # what upstream must change for the patch to be removed
    report: str | None = None  # the address of a public report of the fault

    # What the patch can do to a job. docs/deploy.md lists these for operators.
    stops_job: str | None = None  # when it stops a job
    deletes: str | None = None  # which files it deletes
    changes_numbers: str | None = None  # which results it changes
    # A function of upstream -> how its calls, arguments or results differ for a plugin.
    contract: dict[str, str] = field(default_factory=dict)

    # Where the fault is. `fault_in` or `restores` decides if it is given, and otherwise `versions` does.
    versions: Versions = MS_SWIFT  # the releases that are known to have the fault
    # For a patch that changes numbers: the faulty functions. It applies only where their code is what we have tested.
    fault_in: Names = field(default_factory=dict)
    # For a patch that supplies what a release has removed: it applies only where one of these names is missing.
    restores: Names = field(default_factory=dict)

    # Other patches that this one depends on. Each maps a patch's name to the reason.
    requires: dict[str, str] = field(default_factory=dict)  # without these, this patch is off
    some_jobs_require: dict[str, str] = field(default_factory=dict)  # without these, it has no effect in some jobs
    helped_by: dict[str, str] = field(default_factory=dict)  # without these, it does less

    # For an opt-in patch: its setting, and the value that turns it on. The value 'N' stands for any number but 0.
    setting: tuple[settings.Setting[Any], str] | None = None
    tuned_by: tuple[settings.Setting[Any], ...] = ()  # other settings that have no effect without this patch

    wrong_results: list[Declared] = field(default_factory=list, init=False, repr=False)  # `detects` fills this in
    required_by: list['Patch'] = field(default_factory=list, init=False, repr=False)  # `register` fills this in
    _has_fault: bool | None = field(default=None, init=False)

    def is_on(self) -> bool:
        """Return whether the patch acts in this process."""
        return self.turned_on() and self.enabled()

    def enabled(self) -> bool:
        """Return whether the patch may run, whatever its own opt-in setting says."""
        if self.switched_off() or self.out_of_scope():
            return False
        if not self.has_fault() or not super().enabled():
            return False
        return all(required.enabled() for required in self.requirements())

    def turned_on(self) -> bool:
        """Return False for an opt-in patch whose setting is off, and True for any other patch."""
        if not self.setting:
            return True
        setting, value_for_on = self.setting
        if value_for_on == 'N':
            return bool(setting.get())
        return setting.get() == setting.parse(value_for_on)

    def requirements(self) -> list[Hooks]:
        return [named(name) for name in self.requires]

    def can_observe(self) -> bool:
        """Return False once an observer has failed, in this patch or in one that it requires."""
        return super().can_observe() and all(required.can_observe() for required in self.requirements())

    def advice_on_failure(self) -> str:
        return f'Please report this error, and set SWIFT_GUARD_DISABLE={self.name} if it happens again.'

    # Which jobs get a wrong result without this patch

    def detects(self, result: WrongResult) -> Callable[[Detector], Detector]:
        """Declare a wrong result. The decorated function takes a job's facts, and returns the evidence or None."""

        def declare(detect: Detector) -> Detector:
            self.wrong_results.append(Declared(result, detect))
            return detect

        return declare

    def releases_with(self, result: WrongResult) -> Versions | None:
        """Return the releases that have one of this patch's wrong results, or None if all releases have it."""
        versions = result.releases or self.versions
        # A range that begins at the oldest supported release says nothing about the releases before that one.
        if Versions(versions.distribution, versions.first) in OLDEST_SUPPORTED:
            versions = Versions(versions.distribution, below=versions.below)
        if not versions.first and not versions.below:
            return None
        return versions

    # What the user has chosen

    def switched_off(self) -> bool:
        """Return whether the profile or SWIFT_GUARD_DISABLE leaves this patch out."""
        if not self.named_in_disable() and (profiles.in_profile(self.group) or self.requested()):
            return False
        return self.kept_on_by() is None

    def named_in_disable(self) -> bool:
        """Return whether SWIFT_GUARD_DISABLE names this patch, its group or `all`."""
        return profiles.disabled_by_user(self.name, self.group)

    def requested(self) -> bool:
        """Return whether the user has asked for this patch, by its setting or through SWIFT_GUARD_ENABLE."""
        if self.named_in_disable():
            return False
        if self.setting:
            return self.turned_on()
        return profiles.enabled_by_user(self.name, self.group)

    def set_explicitly(self) -> bool:
        """Return whether this opt-in patch's own variable turns it on, as opposed to SWIFT_GUARD_FAST."""
        return self.setting is not None and self.turned_on() and not self.setting[0].is_implied()

    def kept_on_by(self) -> 'Patch | None':
        """Return a requested patch that requires this one, directly or through others, and so keeps it on.

        A patch that is requested by its own variable overrides SWIFT_GUARD_DISABLE. A patch that is requested through
        SWIFT_GUARD_ENABLE or SWIFT_GUARD_FAST overrides only the profile.
        """
        for dependent in self.required_by:
            requester = dependent if dependent.requested() else dependent.kept_on_by()
            if requester and (requester.set_explicitly() or not self.named_in_disable()):
                return requester
        return None

    # What is installed

    def out_of_scope(self) -> str | None:
        """Say why this patch is not for the ms-swift that this process runs. Return None if it is."""
        if self.before_ms_swift:
            return None
        return route.out_of_scope()

    def has_fault(self) -> bool:
        """Return whether the installed code is known to have the fault. The answer is computed once."""
        if self._has_fault is None:
            self._has_fault = self._look_for_fault()
        return self._has_fault

    def _look_for_fault(self) -> bool:
        """Return whether the installed code has the fault, judged by `fault_in`, else `restores`, else `versions`."""
        if self.fault_in:
            return not self.unknown_functions()
        if self.restores:
            if installed_version(self.versions.distribution) is None:
                return False
            return not all(names.exists(name) for name in spelled_out(self.restores))
        # The default range needs no check here, because `out_of_scope` covers it.
        return self.versions is MS_SWIFT or self.versions.match()

    def unknown_functions(self) -> list[str]:
        """Return the functions of `fault_in` whose code differs from every version in which the fault was shown."""
        unknown = []
        for name in spelled_out(self.fault_in):
            function = names.place_of(name) or name
            if not tested.has_known_fault(self.name, function):
                unknown.append(function)
        return unknown

    def check_again(self) -> None:
        super().check_again()
        self._has_fault = None


# Patches refer to each other by name, so that no patch imports another.
_BY_NAME: dict[str, Hooks] = {}


def register(hook_sets: Iterable[Hooks]) -> None:
    """Make these hooks known by name, and tell each patch which others require it."""
    for hooks in hook_sets:
        _BY_NAME[hooks.name] = hooks
    for patch in registered_patches():
        for name in (*patch.requires, *patch.some_jobs_require):
            required = named(name)
            if isinstance(required, Patch) and patch not in required.required_by:
                required.required_by.append(patch)


def named(name: str) -> Hooks:
    """Return the patch, or the always-on hooks, with this name."""
    return _BY_NAME[name]


def patch_named(name: str) -> Patch:
    patch = named(name)
    assert isinstance(patch, Patch), f'{name} is always on, and is not a patch'
    return patch


def registered_patches() -> list[Patch]:
    return [hooks for hooks in _BY_NAME.values() if isinstance(hooks, Patch)]
