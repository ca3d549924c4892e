"""Install the finder that runs the hooks. A plain `import swift` checks the settings, and loads no patch yet."""

import sys
from importlib import import_module

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Hooks, LenientHooks, catalogue, route
from swift_guard.patching.importer import Deferred, SwiftGuardFinder, installed_finder

GATE = LenientHooks('activation')
# The packages at whose import swift_guard.pth loads us. `activate` must be called before any of them is imported.
_WATCHED_PACKAGES = ('swift', 'mcore_bridge', 'megatron', 'transformer_engine', 'flash_attn_3', 'flash_attn_interface')
# A plain `import swift` runs only these modules, and no patch changes them.
_UNPATCHED_MODULES = (
    'swift',
    'swift.cli',
    'swift.cli.utils',
    'swift.version',
    'swift.utils',
    'swift.utils.import_utils',
)


def _backend() -> list[Hooks]:
    if not settings.portable_kernels():
        return []
    from swift_guard import portable

    return portable.hooks()


def caution() -> str | None:
    """Call the function of this name in `installation`, which loads the patches."""
    return import_module('swift_guard.activation.installation').caution()


def installation_problems() -> list[str]:
    """Call the function of this name in `installation`, which loads the patches."""
    return import_module('swift_guard.activation.installation').installation_problems()


def may_be_patched(module: str) -> bool:
    return module.partition('.')[0] in (*_WATCHED_PACKAGES, 'fla') and module not in _UNPATCHED_MODULES


def _load_patches() -> list[Hooks] | None:
    try:
        return import_module('swift_guard.activation.installation').hook_sets()
    except Exception as error:
        if not route.uses_ms_swift():  # a damaged swift-guard must not stop a program that uses Megatron by itself
            return None
        # Upstream would catch an ImportError, and run on without the fixes.
        raise SwiftGuardError(
            f'swift-guard is installed but cannot be loaded ({error!r}), and ms-swift must not run without its fixes. '
            'Reinstall it, or run: pip uninstall swift-guard'
        ) from error


@GATE.before_import('swift')
def _start() -> None:
    for setting in settings.ALL:
        setting.get()
    catalogue.check_chosen_names()
    if not catalogue.has_every_file():
        _load_patches()  # which reports the damaged install
    if settings.MODE.get() != 'train':
        from swift_guard.flags import hook_mode

        hook_mode.require_hooks()
    route.note_ms_swift()
    if finder := installed_finder():
        finder.catch_up()


def _new_finder() -> SwiftGuardFinder:
    finder = SwiftGuardFinder([GATE, *_backend()], Deferred(may_be_patched, _load_patches))
    imported = [name for name in list(sys.modules) if name.partition('.')[0] in _WATCHED_PACKAGES]
    if missed := sorted(filter(finder.watches, imported)):
        raise SwiftGuardError(
            f'swift-guard was activated too late: {missed[0]} is already imported and would run unpatched. '
            'Call swift_guard.activate() before importing it.'
        )
    return finder


def take_over(boot_finder: object) -> SwiftGuardFinder:
    """Replace the finder that swift_guard.pth installed. After an error it stays, so every import fails."""
    finder = installed_finder()
    if finder is None:
        finder = _new_finder()
        # In place: the import system is iterating over this list.
        sys.meta_path[[id(each) for each in sys.meta_path].index(id(boot_finder))] = finder
    return finder


def activate() -> None:
    if installed_finder() is None:
        sys.meta_path.insert(0, _new_finder())
