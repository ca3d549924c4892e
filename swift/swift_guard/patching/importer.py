"""The meta-path finder that runs hooks as upstream's modules are imported."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from swift_guard.patching import route, wrapping
from swift_guard.patching.declarations import Hooks
from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.wrapping import Wrap


def _covers(pattern: str, module: str) -> bool:
    if pattern.endswith('.*'):
        return module.startswith(pattern[:-1])
    return module == pattern.removesuffix('?')


class SwiftGuardFinder:
    """Runs the hooks, given innermost first. Most of them wait until the program has imported ms-swift."""

    def __init__(self, hook_sets: Iterable[Hooks]) -> None:
        self.hook_sets = list(hook_sets)
        self._hooks_by_pattern: dict[str, list[Hooks]] = {}
        for hooks in self.hook_sets:
            for pattern in dict.fromkeys(target.partition(':')[0] for target in hooks.targets()):
                self._hooks_by_pattern.setdefault(pattern, []).append(hooks)
        self._prefixes = tuple(pattern[:-1] for pattern in self._hooks_by_pattern if pattern.endswith('.*'))
        self._imported_before_ms_swift: list[str] = []

    def watches(self, name: str) -> bool:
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
        """The wraps that are applied now, innermost first."""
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
        return [hooks for hooks in self.hook_sets if hooks in waiting]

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
