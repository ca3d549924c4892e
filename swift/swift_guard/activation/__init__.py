"""Turn swift-guard on in a process, by installing the import finder that runs the patches.

1. When Python starts, swift_guard.pth installs a tiny boot finder, which imports nothing.
2. At the first import of a watched package, the boot finder calls `take_over`, which installs the real finder.
3. `import swift` checks the settings, and loads no patch yet. So commands that never use Megatron stay fast.
4. At the first import of a module that a patch may change, the finder loads all patches through installation.py.

`activate` does step 2 by hand, for an interpreter that skips `.pth` files.
"""

import sys
from importlib import import_module

from swift_guard import SwiftGuardError, settings
from swift_guard.patching import Hooks, LenientHooks, catalogue, route
from swift_guard.patching.importer import Deferred, SwiftGuardFinder, installed_finder

GATE = LenientHooks('activation')  # holds this file's own import hook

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


def _portable_backend() -> list[Hooks]:
    """Return the hooks that run Megatron without Transformer Engine, if the user has asked for that."""
    if not settings.portable_kernels():
        return []
    from swift_guard import portable

    return portable.hooks()


def caution() -> str | None:
    """Return a warning if this ms-swift is untested or some fixes are off. This loads the patches."""
    return import_module('swift_guard.activation.installation').caution()


def installation_problems() -> list[str]:
    """Return the reasons why a job started with this interpreter would run unpatched. This loads the patches."""
    return import_module('swift_guard.activation.installation').installation_problems()


def may_be_patched(module: str) -> bool:
    """Return whether the patches must be loaded before this module is imported."""
    package = module.partition('.')[0]
    return package in (*_WATCHED_PACKAGES, 'fla', 'mindspeed') and module not in _UNPATCHED_MODULES


def _load_patches() -> list[Hooks] | None:
    """Load all patches. If that fails, raise in an ms-swift job, and return None in any other program."""
    try:
        return import_module('swift_guard.activation.installation').hook_sets()
    except Exception as error:
        if not route.uses_ms_swift():  # a damaged swift-guard must not stop a program that uses Megatron by itself
            return None
        # Upstream would catch an ImportError, and run on without the fixes.
        raise SwiftGuardError(
            f'swift-guard is installed but cannot be loaded ({error!r}), and ms-swift must not run without its fixes. '
            'Reinstall swift-guard. To use unpatched ms-swift instead, run: pip uninstall swift-guard'
        ) from error


@GATE.before_import('swift')
def _check_before_ms_swift() -> None:
    """Raise for an invalid setting or a damaged install. Then patch the modules that were imported before ms-swift."""
    for setting in settings.ALL:
        setting.get()  # raises if the value is invalid
    catalogue.check_chosen_names()
    if not catalogue.has_every_file():
        _load_patches()  # raises, and names the missing file
    if settings.MODE.get() != 'train':
        from swift_guard.flags import hook_mode

        hook_mode.require_hooks()
    route.note_ms_swift()
    finder = installed_finder()
    if finder:
        finder.catch_up()


def _new_finder() -> SwiftGuardFinder:
    """Create the import finder that applies the patches. Raise if a module to patch has already been imported."""
    finder = SwiftGuardFinder([GATE, *_portable_backend()], Deferred(may_be_patched, _load_patches))
    imported = [name for name in list(sys.modules) if name.partition('.')[0] in _WATCHED_PACKAGES]
    missed = sorted(name for name in imported if finder.watches(name))
    if missed:
        raise SwiftGuardError(
            f'swift-guard was activated too late: {missed[0]} is already imported and would run unpatched. '
            'Call swift_guard.activate() before importing it.'
        )
    return finder


def take_over(boot_finder: object) -> SwiftGuardFinder:
    """Replace the temporary import finder of swift_guard.pth with the finder that applies the patches.

    If this raises, `boot_finder` stays, so every later import of one of `_WATCHED_PACKAGES` fails in the same way.
    """
    finder = installed_finder()
    if finder is None:
        finder = _new_finder()
        # The list is changed in place and keeps its length, because the import system is iterating over it.
        for index, installed in enumerate(sys.meta_path):
            if installed is boot_finder:
                sys.meta_path[index] = finder
    return finder


def activate() -> None:
    """Install the import finder that applies the patches, unless it is installed already."""
    if installed_finder() is None:
        sys.meta_path.insert(0, _new_finder())
