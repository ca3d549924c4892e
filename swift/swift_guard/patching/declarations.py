"""What a patch says about itself, and the hooks through which it acts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from swift_guard import settings
from swift_guard.patching.versions import MS_SWIFT, UNKNOWN, Versions, installed_version
from swift_guard.patching.wrapping import Wrap

F = TypeVar('F', bound=Callable[..., Any])


@dataclass(eq=False)
class Hooks:
    """A named set of changes to upstream. A module name may end in `.*` to cover every submodule."""

    name: str
    wrapped: list[Wrap] = field(default_factory=list, init=False)
    before: list[tuple[str, Callable[[], None]]] = field(default_factory=list, init=False)
    after: list[tuple[str, Callable[[ModuleType], None]]] = field(default_factory=list, init=False)
    providers: list[tuple[str, Callable[[str], ModuleSpec | None]]] = field(default_factory=list, init=False)

    def enabled(self) -> bool:
        return True

    def remedy(self) -> str:
        """What a user can do when upstream no longer fits these hooks."""
        return 'Install the upstream versions that swift-guard requires.'

    def targets(self) -> list[str]:
        modules = [module for module, _ in (*self.providers, *self.before, *self.after)]
        return list(dict.fromkeys([*modules, *(wrap.target for wrap in self.wrapped)]))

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


@dataclass(eq=False, kw_only=True)
class Patch(Hooks):
    """Hooks that fix one fault, and that a user can switch off by name."""

    fault: str
    retire_when: str
    report: str | None = None
    versions: Versions = MS_SWIFT

    def switched_off(self) -> bool:
        return not settings.DISABLE.get().isdisjoint({self.name, 'all'})

    def enabled(self) -> bool:
        return not self.switched_off() and self.versions.match()

    def remedy(self) -> str:
        return f'Install {self.versions} unmodified, or set SWIFT_GUARD_DISABLE={self.name} to run without this fix.'

    def status(self) -> str:
        if self.switched_off():
            return 'off'
        if installed_version(self.versions.distribution) == UNKNOWN:
            return 'version unknown'
        return 'on' if self.versions.match() else 'not applicable'
