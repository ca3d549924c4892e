"""Check the installed releases and the settings, while ms-swift's Megatron code is imported.

Importing this module loads every patch. docs/supported.md describes the checks for users.
"""

import os
import sys
from types import ModuleType

from swift_guard.checkpoints import hook_resume_guard
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.flags import hook_mode
from swift_guard.log import logger
from swift_guard.patches import ALWAYS, PATCHES, check_chosen_names
from swift_guard.patching import Hooks, LenientHooks, profiles, route, source, status, versions
from swift_guard.patching.importer import installed_finder
from swift_guard.patching.locating import FINDER_NAMES
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, MS_SWIFT, installed_version
from swift_guard.telemetry import hook_run_record

GATE = LenientHooks('installation')  # holds this file's own import hooks
# Holds the last warning. Child processes inherit it, so a command and its ranks give that warning only once.
_WARNED = '_SWIFT_GUARD_WARNED'


def hook_sets() -> list[Hooks]:
    """Return the hooks for the import finder: this file's checks, every patch, and the hooks that are always on."""
    return [GATE, *PATCHES, *ALWAYS]


def caution() -> str | None:
    """Return a warning if this ms-swift was not tested, or if the installed releases turn off a fix."""
    return status.caution(PATCHES)


def setting_warnings() -> list[str]:
    return status.setting_warnings(PATCHES)


def installation_problems() -> list[str]:
    """Return the reasons why a job started with this interpreter would run unpatched."""
    check_chosen_names()
    problems = []
    if installed_version(MS_SWIFT.distribution) is None:
        problems.append('ms-swift is not installed. Install swift-guard again, with its dependencies.')
    elif route.out_of_scope():
        problems.append(f'{route.out_of_scope()} Upgrade ms-swift to get the fixes.')
    if not any(type(finder).__name__ in FINDER_NAMES for finder in sys.meta_path):
        problems.append(
            'swift_guard.pth did not run, so jobs would start unpatched. Install swift-guard into site-packages '
            '(not with --target), or call swift_guard.activate() before importing swift.'
        )
    return problems


def _warn_once(text: str | None) -> None:
    if text and is_rank_zero() and os.environ.get(_WARNED) != text:
        os.environ[_WARNED] = text
        logger.warning(text)


@GATE.before_import('swift.cli.main')
def _leave_the_v5_launcher_alone() -> None:
    if route.launcher_chooses_v5():
        route.note_v5()


@GATE.before_import(route.V5_PACKAGE)
def _leave_the_v5_job_alone() -> None:
    """Turn the patches off for a job that runs ms-swift 5's new training loop, and tell the user."""
    # A job that already runs version 4's pipeline only imports a helper from the new package.
    if 'swift.pipelines.base' in sys.modules:
        return
    route.note_v5()
    hook_mode.refuse_to_train()
    hook_resume_guard.check_command_line()
    if not profiles.everything_is_disabled():
        sentences = [route.V5_REASON]
        for setting in status.turned_on_settings(PATCHES):
            sentences.append(f'{setting.as_set()} has no effect.')
        sentences.append('To get the fixes, unset USE_SWIFT_V5 and use the `megatron` command.')
        _warn_once(' '.join(sentences))


@GATE.before_import('mcore_bridge', 'megatron.core')
def _follow_the_import_path() -> None:
    """Decide again which patches apply, if sys.path now leads to another version of mcore-bridge or megatron-core.

    A script can put a git clone of either library on sys.path after `import swift`.
    """
    libraries = (MCORE_BRIDGE.distribution, MEGATRON_CORE.distribution)
    versions_before = [installed_version(name) for name in libraries]
    installed_version.cache_clear()
    versions_now = [installed_version(name) for name in libraries]
    if versions_now == versions_before:
        return
    source.forget(answers=True)
    finder = installed_finder()
    if finder:
        for hooks in finder.hook_sets:
            hooks.check_again()


@GATE.before_import('swift.megatron')
def _check_megatron() -> None:
    """Stop a job whose settings cannot be honoured, and warn of patches that are off."""
    hook_mode.refuse_to_train()
    _follow_the_import_path()
    hook_resume_guard.require_hooks()
    _warn_once(caution())
    if not is_rank_zero():
        return
    # Usually the run record logs these lines when the job starts.
    if not hook_run_record.HOOKS.enabled():
        logger.warning(f'These patches are off: {status.summary_of_off(PATCHES)}.')
        for text in setting_warnings():
            logger.warning(text)
    clone_warning = versions.unused_megatron_clone()
    if clone_warning:
        logger.warning(clone_warning)


@GATE.after_import('swift.megatron')
def _free_the_parsed_source(module: ModuleType) -> None:
    source.forget(answers=False)
