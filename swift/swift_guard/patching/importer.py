"""The meta-path finder that runs hooks as upstream's modules are imported."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, cast

from swift_guard.patching import order, route, wrapping
from swift_guard.patching.declarations import Hooks
from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.wrapping import Wrap


def _covers(pattern: str, module: str) -> bool:
    if pattern.endswith('.*'):
        return module.startswith(pattern[:-1])
    return module == pattern.removesuffix('?')


class Deferred(NamedTuple):
    """Hooks that are loaded only when a program first imports a module that may need them."""

    is_due: Callable[[str], bool]  # given the module's name
    load: Callable[[], Iterable[Hooks] | None]  # None leaves them deferred


class SwiftGuardFinder:
    """Runs the hooks. Most of them wait until the program has imported ms-swift."""

    def __init__(self, hook_sets: Iterable[Hooks], deferred: Deferred | None = None) -> None:
        self.hook_sets: list[Hooks] = []
        self._hooks_by_pattern: dict[str, list[Hooks]] = {}
        self._prefixes: tuple[str, ...] = ()
        self._imported_before_ms_swift: list[str] = []
        self._deferred = deferred
        self._add(hook_sets)

    def _add(self, hook_sets: Iterable[Hooks]) -> None:
        for hooks in hook_sets:
            if hooks in self.hook_sets:  # two threads have loaded the deferred hooks at once
                continue
            self.hook_sets.append(hooks)
            for pattern in hooks.watched_modules():
                self._hooks_by_pattern.setdefault(pattern, []).append(hooks)
        self._prefixes = tuple(pattern[:-1] for pattern in self._hooks_by_pattern if pattern.endswith('.*'))

    def load_deferred(self) -> None:
        """After an error the hooks stay deferred, so every later import that needs them fails too."""
        deferred = self._deferred
        hook_sets = deferred.load() if deferred else None
        if hook_sets is not None:
            self._add(hook_sets)
            self._deferred = None

    def watches(self, name: str) -> bool:
        if self._deferred and self._deferred.is_due(name):
            self.load_deferred()
        return name in self._hooks_by_pattern or name.startswith(self._prefixes)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not self.watches(name):
            return None
        for provide in self._import_hooks('providers', name, self._providing(name)):
            if spec := provide(name):
                break
        else:
            spec = find_real_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _HookedLoader(self, spec))
        return spec

    def run_before(self, name: str) -> None:
        # One at a time, because a hook may change which of the later ones are enabled.
        for hooks in self._waiting_for(name):
            if self._may_act(hooks):
                for hook in self._import_hooks('before', name, [hooks]):
                    hook()

    def run_after(self, name: str, module: ModuleType) -> None:
        if not route.uses_ms_swift():
            self._imported_before_ms_swift.append(name)
        self._change(name, module, filter(self._is_due, self._waiting_for(name)))

    def catch_up(self) -> None:
        """Patch the modules that the program imported before ms-swift."""
        while self._imported_before_ms_swift:
            name = self._imported_before_ms_swift.pop(0)
            if name in sys.modules:
                late = [hooks for hooks in self._waiting_for(name) if not hooks.before_ms_swift]
                self._change(name, sys.modules[name], late)

    def wraps_in_place(self) -> list[Wrap]:
        """The wraps that are applied now."""
        return [wrap for hooks in self.hook_sets for wrap in hooks.wrapped if wrap.in_place()]

    def rewrap(self, wraps: Iterable[Wrap]) -> None:
        """Put back any of these wraps that another patcher has displaced."""
        by_module: dict[str, list[Wrap]] = {}
        for wrap in wraps:
            by_module.setdefault(wrap.module, []).append(wrap)
        for name, of_this_module in by_module.items():
            wrapping.install(sys.modules[name], of_this_module)

    def _change(self, name: str, module: ModuleType, hook_sets: Iterable[Hooks]) -> None:
        acting = []
        for hooks in hook_sets:
            if hooks.enabled():
                acting.append(hooks)
            else:
                hooks.miss_import(name)
        for hook in self._import_hooks('after', name, acting):
            hook(module)
        wrapping.install(module, [wrap for hooks in acting for wrap in hooks.chosen_wraps() if wrap.module == name])

    def _waiting_for(self, name: str) -> list[Hooks]:
        waiting = [each for pattern, sets in self._hooks_by_pattern.items() if _covers(pattern, name) for each in sets]
        names = order.OF_TARGETS.get(name, ())
        # The hooks that the list does not name, such as the portable backend, come first.
        unlisted = [hooks for hooks in self.hook_sets if hooks in waiting and hooks.name not in names]
        listed = {hooks.name: hooks for hooks in waiting if hooks.name in names}
        return unlisted + [listed[each] for each in names if each in listed]

    def _is_due(self, hooks: Hooks) -> bool:
        return hooks.before_ms_swift or route.uses_ms_swift()

    def _may_act(self, hooks: Hooks) -> bool:
        return self._is_due(hooks) and hooks.enabled()

    def _providing(self, name: str) -> list[Hooks]:
        return [hooks for hooks in self._waiting_for(name) if hooks.providers and self._may_act(hooks)]

    def _import_hooks(self, kind: str, name: str, hook_sets: list[Hooks]) -> list[Callable[..., Any]]:
        return [hook for hooks in hook_sets for pattern, hook in getattr(hooks, kind) if _covers(pattern, name)]


def installed_finder() -> SwiftGuardFinder | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, SwiftGuardFinder)), None)


class _HookedLoader:
    def __init__(self, finder: SwiftGuardFinder, spec: ModuleSpec) -> None:
        self._finder = finder
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        self._finder.run_before(name)
        self._loader.exec_module(module)
        # Some of upstream's packages replace themselves in sys.modules.
        self._finder.run_after(name, sys.modules.get(name, module))


class _FillingLoader:
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def synthetic_spec(name: str, fill: Callable[[ModuleType], None], *, is_package: bool = False) -> ModuleSpec:
    """A spec for a module that has no file: `fill(module)` runs in place of its source."""
    return ModuleSpec(name, cast(Any, _FillingLoader(fill)), is_package=is_package)
