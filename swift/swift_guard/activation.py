"""Decide which hooks this process gets, and install the finder that runs them."""

import sys

from swift_guard import record, settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.errors import SwiftGuardError
from swift_guard.log import logger
from swift_guard.patches import PATCHES, check_disabled_names
from swift_guard.patches.launcher import mode
from swift_guard.patching import Hooks
from swift_guard.patching.importer import SwiftGuardFinder, installed_finder
from swift_guard.patching.versions import (
    MCORE_BRIDGE,
    MEGATRON_CORE,
    MS_SWIFT,
    Versions,
    installed_version,
    unsupported,
    unused_megatron_clone,
)

VERSION_CHECK = Hooks('version-check')


def _require(*required: Versions) -> None:
    # pip upgrades past our pins without an error, so they are checked again here.
    if problems := unsupported(*required):
        raise SwiftGuardError('\n'.join(problems))


@VERSION_CHECK.before_import('swift')
def _require_ms_swift() -> None:
    _require(MS_SWIFT)


@VERSION_CHECK.before_import('mcore_bridge', 'megatron.core')
def _follow_the_import_path() -> None:
    """A script may put a clone on sys.path after `import swift`."""
    names = (MCORE_BRIDGE.distribution, MEGATRON_CORE.distribution)
    before = [*map(installed_version, names)]
    installed_version.cache_clear()
    if [*map(installed_version, names)] != before and (finder := installed_finder()):
        finder.use(_chosen_hooks())


@VERSION_CHECK.before_import('swift.megatron')
def _require_megatron() -> None:
    _follow_the_import_path()
    _require(MCORE_BRIDGE, MEGATRON_CORE)
    if is_rank_zero() and (warning := unused_megatron_clone()):
        logger.warning(warning)


def _chosen_hooks() -> list[Hooks]:
    for setting in settings.ALL:
        setting.get()
    check_disabled_names()
    hook_sets: list[Hooks] = [] if 'all' in settings.DISABLE.get() else [VERSION_CHECK]
    if settings.portable_kernels():
        from swift_guard import portable

        # First, so that they are innermost: they stand in for the hardware under the fixes.
        hook_sets += portable.hooks()
    hook_sets += [patch for patch in PATCHES if patch.enabled()]
    return [mode.HOOKS, *hook_sets, record.HOOKS] if MS_SWIFT.match() else hook_sets


def _new_finder() -> SwiftGuardFinder:
    finder = SwiftGuardFinder(_chosen_hooks())
    if missed := sorted(name for name in list(sys.modules) if finder.watches(name)):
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


def active_patches() -> list[str]:
    return record.active_patches()
