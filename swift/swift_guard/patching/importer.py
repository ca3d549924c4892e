"""The meta-path finder that runs hooks as upstream's modules are imported."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from swift_guard.patching.declarations import Hooks
from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.wrapping import Wrap


def _covers(pattern: str, module: str) -> bool:
    return module.startswith(pattern[:-1]) if pattern.endswith('.*') else module == pattern


class SwiftGuardFinder:
    def __init__(self, hook_sets: Iterable[Hooks]) -> None:
        self.use(hook_sets)

    def use(self, hook_sets: Iterable[Hooks]) -> None:
        self.hook_sets = list(hook_sets)
        patterns = {target.partition(':')[0] for hooks in self.hook_sets for target in hooks.targets()}
        self._modules = {pattern for pattern in patterns if not pattern.endswith('.*')}
        self._prefixes = tuple(pattern[:-1] for pattern in patterns - self._modules)

    def watches(self, name: str) -> bool:
        return name in self._modules or name.startswith(self._prefixes)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not self.watches(name):
            return None
        for provide in self._hooks('providers', name):
            if spec := provide(name):
                break
        else:
            spec = find_real_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _HookedLoader(self, spec))
        return spec

    def run_before(self, name: str) -> None:
        for hook in self._hooks('before', name):
            hook()

    def run_after(self, name: str, module: ModuleType) -> None:
        for hook in self._hooks('after', name):
            hook(module)
        self._wrap(name, module)

    def wraps_in_place(self) -> list[Wrap]:
        """In the order in which they were applied."""
        return [wrap for hooks in self.hook_sets for wrap in hooks.wrapped if wrap.in_place()]

    def rewrap(self, only: Iterable[Wrap] | None = None) -> None:
        """Put back any of these wrappers that another patcher has displaced."""
        for wrap in (wrap for hooks in self.hook_sets for wrap in hooks.wrapped) if only is None else only:
            if wrap.module in sys.modules:
                wrap.apply(sys.modules[wrap.module])

    def _wrap(self, name: str, module: ModuleType) -> None:
        for hooks in self.hook_sets:
            for wrap in hooks.wrapped:
                if wrap.module == name:
                    wrap.apply(module)

    def _hooks(self, kind: str, name: str) -> list[Callable[..., Any]]:
        declared = ((hooks, pattern, hook) for hooks in self.hook_sets for pattern, hook in getattr(hooks, kind))
        return [hook for hooks, pattern, hook in declared if _covers(pattern, name) and hooks.enabled()]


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
