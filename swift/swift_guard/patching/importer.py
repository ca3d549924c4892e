"""The import finder, which runs hooks while upstream's modules are imported.

The finder is first on `sys.meta_path`. For a module that some hooks watch, it lets Python find the module as usual, and
then replaces the loader. That loader runs the `before_import` hooks, the module itself, the `after_import` hooks, and
last installs the wrappers. All this happens before the `import` statement returns, so no other module can keep a
reference to an unpatched function.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple, cast

from swift_guard.patching import order, route, wrapping
from swift_guard.patching.hooks import Hooks
from swift_guard.patching.locating import find_real_spec
from swift_guard.patching.wrapping import Wrap


def _covers(pattern: str, module: str) -> bool:
    """Return whether a declared module name, which may end in `.*` or `?`, stands for this module."""
    if pattern.endswith('.*'):
        return module.startswith(pattern.removesuffix('*'))
    return module == pattern.removesuffix('?')


def _for_module(module: str, import_hooks: Iterable[tuple[str, Callable[..., Any]]]) -> list[Callable[..., Any]]:
    """Select the import hooks that were declared for this module."""
    return [hook for pattern, hook in import_hooks if _covers(pattern, module)]


def _is_due(hooks: Hooks) -> bool:
    """Return whether these hooks may act yet. Most hooks act only after ms-swift has been imported."""
    return hooks.before_ms_swift or route.uses_ms_swift()


class Deferred(NamedTuple):
    """Hooks that are loaded only when a program first imports a module that may need them."""

    is_due: Callable[[str], bool]  # takes the module's name
    load: Callable[[], Iterable[Hooks] | None]  # may return None, which leaves the hooks deferred


class SwiftGuardFinder:
    """The finder on `sys.meta_path` that runs the hooks."""

    def __init__(self, hook_sets: Iterable[Hooks], deferred: Deferred | None = None) -> None:
        self.hook_sets: list[Hooks] = []
        self._hooks_by_pattern: dict[str, list[Hooks]] = {}
        self._prefixes: tuple[str, ...] = ()  # of the patterns that end in `.*`
        self._imported_before_ms_swift: list[str] = []
        self._deferred = deferred
        self._add(hook_sets)

    def _add(self, hook_sets: Iterable[Hooks]) -> None:
        """Start watching the modules of these hooks."""
        for hooks in hook_sets:
            if hooks in self.hook_sets:  # two threads have loaded the deferred hooks at once
                continue
            self.hook_sets.append(hooks)
            for pattern in hooks.watched_modules():
                self._hooks_by_pattern.setdefault(pattern, []).append(hooks)
        wildcards = [pattern for pattern in self._hooks_by_pattern if pattern.endswith('.*')]
        self._prefixes = tuple(pattern.removesuffix('*') for pattern in wildcards)

    def load_deferred(self) -> None:
        """Load the deferred hooks. After an error they stay deferred, so every later import that needs them fails."""
        deferred = self._deferred
        if deferred is None:
            return
        hook_sets = deferred.load()
        if hook_sets is not None:
            self._add(hook_sets)
            self._deferred = None

    def watches(self, name: str) -> bool:
        """Return whether any hooks wait for this module."""
        if self._deferred and self._deferred.is_due(name):
            self.load_deferred()
        return name in self._hooks_by_pattern or name.startswith(self._prefixes)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Return a watched module's spec with our loader in it. Python calls this for every import."""
        if not self.watches(name):
            return None
        spec = self._provided_spec(name) or find_real_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _HookedLoader(self, spec))
        return spec

    def _provided_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec that a `provides` hook supplies for this module, if one does."""
        providers = []
        for hooks in self._waiting_for(name):
            if hooks.providers and _is_due(hooks) and hooks.enabled():
                providers += _for_module(name, hooks.providers)
        for provide in providers:
            spec = provide(name)
            if spec:
                return spec
        return None

    def run_before(self, name: str) -> None:
        """Run the `before_import` hooks of this module."""
        # Each set is checked just before it runs, because a hook may change which of the later ones are enabled.
        for hooks in self._waiting_for(name):
            if _is_due(hooks) and hooks.enabled():
                for hook in _for_module(name, hooks.before):
                    hook()

    def run_after(self, name: str, module: ModuleType) -> None:
        """Patch a module that has just run. If ms-swift is not imported yet, most hooks wait for `catch_up`."""
        if not route.uses_ms_swift():
            self._imported_before_ms_swift.append(name)
        due = [hooks for hooks in self._waiting_for(name) if _is_due(hooks)]
        self._patch_module(name, module, due)

    def catch_up(self) -> None:
        """Patch the modules that the program imported before ms-swift."""
        while self._imported_before_ms_swift:
            name = self._imported_before_ms_swift.pop(0)
            if name in sys.modules:
                waited = [hooks for hooks in self._waiting_for(name) if not hooks.before_ms_swift]
                self._patch_module(name, sys.modules[name], waited)

    def wraps_in_place(self) -> list[Wrap]:
        """Return every `Wrap` that is currently installed on its upstream function."""
        wraps = []
        for hooks in self.hook_sets:
            wraps += [wrap for wrap in hooks.wrapped if wrap.in_place()]
        return wraps

    def rewrap(self, wraps: Iterable[Wrap]) -> None:
        """Apply again any of these wraps that another library has displaced."""
        wraps_by_module: dict[str, list[Wrap]] = {}
        for wrap in wraps:
            wraps_by_module.setdefault(wrap.module, []).append(wrap)
        for name, module_wraps in wraps_by_module.items():
            wrapping.install(sys.modules[name], module_wraps)

    def _patch_module(self, name: str, module: ModuleType, hook_sets: Iterable[Hooks]) -> None:
        """Run the `after_import` hooks of each enabled `Hooks` on this module, and then install their wrappers."""
        enabled = []
        for hooks in hook_sets:
            if hooks.enabled():
                enabled.append(hooks)
            else:
                hooks.miss_import(name)

        for hooks in enabled:
            for hook in _for_module(name, hooks.after):
                hook(module)

        wraps = []
        for hooks in enabled:
            wraps += [wrap for wrap in hooks.chosen_wraps() if wrap.module == name]
        wrapping.install(module, wraps)

    def _waiting_for(self, name: str) -> list[Hooks]:
        """Return the hooks that watch this module, in the order in which they run."""
        waiting = []
        for pattern, hook_sets in self._hooks_by_pattern.items():
            if _covers(pattern, name):
                waiting += hook_sets

        # The hooks that order.py does not list, such as the portable backend, come first.
        listed_names = order.OF_TARGETS.get(name, ())
        unlisted = [hooks for hooks in self.hook_sets if hooks in waiting and hooks.name not in listed_names]
        waiting_by_name = {hooks.name: hooks for hooks in waiting}
        listed = [waiting_by_name[listed] for listed in listed_names if listed in waiting_by_name]
        return unlisted + listed


def installed_finder() -> SwiftGuardFinder | None:
    for finder in sys.meta_path:
        if isinstance(finder, SwiftGuardFinder):
            return finder
    return None


class _HookedLoader:
    """A module's real loader, with the finder's hooks run before and after the module's code."""

    def __init__(self, finder: SwiftGuardFinder, spec: ModuleSpec) -> None:
        self._finder = finder
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Run the module between its hooks."""
        name = self._spec.name
        # Put the real loader back, so that the imported module looks as it does without us.
        self._spec.loader = self._loader
        module.__loader__ = self._loader
        self._finder.run_before(name)
        self._loader.exec_module(module)
        # Some of upstream's packages replace themselves in sys.modules while they run.
        self._finder.run_after(name, sys.modules.get(name, module))


class _FillingLoader:
    """A loader that calls a function in place of a module's source."""

    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python creates an ordinary empty module


def synthetic_spec(name: str, fill: Callable[[ModuleType], None], *, is_package: bool = False) -> ModuleSpec:
    """Return a spec for a module that has no file. `fill(module)` runs in place of its source."""
    return ModuleSpec(name, cast(Any, _FillingLoader(fill)), is_package=is_package)
