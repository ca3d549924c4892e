"""What a patch says about itself, and the hooks through which it acts."""

import graphlib
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from swift_guard import settings
from swift_guard.patching import source
from swift_guard.patching.versions import MS_SWIFT, TESTED, Versions, installed_version
from swift_guard.patching.wrapping import Wrap

F = TypeVar('F', bound=Callable[..., object])
# `module` or `module:Class` -> names in it, with spaces between them. One that ends in `?` may be missing.
Names = dict[str, str]


def spelled_out(names: Names) -> list[str]:
    return [f'{holder}{"." if ":" in holder else ":"}{name}' for holder, text in names.items() for name in text.split()]


@dataclass(eq=False)
class Hooks:
    """A named set of changes to upstream. A module name may end in `.*` to cover every submodule."""

    name: str = ''  # a patch gets its own from the list in `patches`
    _: KW_ONLY
    swaps: Names = field(default_factory=dict)
    needs: Names = field(default_factory=dict)
    outside: dict[str, str] = field(default_factory=dict)  # hooks whose wrappers these must enclose -> why
    wrapped: list[Wrap] = field(default_factory=list, init=False)
    before: list[tuple[str, Callable[[], None]]] = field(default_factory=list, init=False)
    after: list[tuple[str, Callable[[ModuleType], None]]] = field(default_factory=list, init=False)
    providers: list[tuple[str, Callable[[str], ModuleSpec | None]]] = field(default_factory=list, init=False)

    def enabled(self) -> bool:
        return True

    def remedy(self) -> str:
        """What a user can do when upstream no longer fits these hooks."""
        return 'Install a tested release, or set SWIFT_GUARD_DISABLE=all to run without the fixes.'

    def targets(self) -> list[str]:
        modules = [module for module, _ in (*self.providers, *self.before, *self.after)]
        return list(dict.fromkeys([*modules, *(wrap.target for wrap in self.wrapped)]))

    def required_names(self) -> list[str]:
        """Hooks on other packages' modules may wait for one that only some releases have."""
        hooked = (target for target in self.targets() if ':' in target or target.startswith('swift.'))
        names = (*hooked, *spelled_out(self.swaps), *spelled_out(self.needs))
        return [name for name in dict.fromkeys(names) if not name.endswith('?')]

    def wraps(self, *targets: str) -> Callable[[F], F]:
        """Route calls of `module:Class.function` through `wrapper(original, ...)`.

        The parameters that the wrapper names after `original` must be upstream's, in upstream's order.
        """

        def declare(wrapper: F) -> F:
            self.wrapped += [Wrap(self, target, wrapper) for target in targets]
            return wrapper

        return declare

    def before_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook()` just before each module runs."""
        return _appending(self.before, modules)

    def after_import(self, *modules: str) -> Callable[[F], F]:
        """Call `hook(module)` as soon as each module has run, before anyone can bind its names."""
        return _appending(self.after, modules)

    def provides(self, *modules: str) -> Callable[[F], F]:
        """Ask `hook(name)` for each module's spec. None leaves the search to Python."""
        return _appending(self.providers, modules)


def _appending(hooks: list[Any], modules: tuple[str, ...]) -> Callable[[F], F]:
    def declare(hook: F) -> F:
        hooks.extend((module, hook) for module in modules)
        return hook

    return declare


def innermost_first(hook_sets: Iterable[Hooks]) -> list[Hooks]:
    """By `outside`, and then by name: a place in a list decides nothing."""
    by_name = {hooks.name: hooks for hooks in hook_sets}
    order = graphlib.TopologicalSorter({name: sorted(by_name[name].outside) for name in sorted(by_name)})
    return [by_name[name] for name in order.static_order()]


@dataclass(eq=False, kw_only=True)
class Patch(Hooks):
    """Hooks that fix one fault, and that a user can switch off by name."""

    fault: str
    retire_when: str
    report: str | None = None
    versions: Versions = MS_SWIFT
    fault_in: Names = field(default_factory=dict)  # of a patch that changes numbers: ms-swift's faulty functions
    requires: dict['Patch', str] = field(default_factory=dict)  # -> why
    setting: tuple[settings.Setting[Any], str] | None = None  # with the value that turns it on, or N for any but 0

    def required_names(self) -> list[str]:
        return list(dict.fromkeys([*super().required_names(), *spelled_out(self.fault_in)]))

    def switched_off(self) -> bool:
        return settings.DISABLE.name in os.environ and not settings.DISABLE.get().isdisjoint({self.name, 'all'})

    def wanted(self) -> bool:
        return not self.switched_off() and self.versions.match() and all(other.enabled() for other in self.requires)

    def fault_is_known(self) -> bool:
        tested = installed_version(MS_SWIFT.distribution) in TESTED
        return tested or all(map(source.is_as_tested, spelled_out(self.fault_in)))

    def enabled(self) -> bool:
        """Whether its hooks run. They ask `turned_on` themselves."""
        return self.wanted() and self.fault_is_known()

    def turned_on(self) -> bool:
        if not self.setting:
            return True
        setting, value = self.setting
        return bool(setting.get()) if value == 'N' else setting.get() == setting.parse(value)

    def remedy(self) -> str:
        return f'Install a tested release, or set SWIFT_GUARD_DISABLE={self.name} to run without this fix.'
