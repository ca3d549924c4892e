"""Decide which hooks this process gets, and install the finder that runs them. See docs/versions.md."""

import os
import sys
from pathlib import Path

from swift_guard import SwiftGuardError, settings, upstream
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.device.accelerator import local_rank
from swift_guard.log import logger
from swift_guard.patches import PATCHES, check_disabled_names
from swift_guard.patches.flags import given_flags
from swift_guard.patches.launcher import mode
from swift_guard.patches.supervise import run_record
from swift_guard.patching import Hooks, fit, source, versions
from swift_guard.patching.declarations import innermost_first
from swift_guard.patching.importer import SwiftGuardFinder, installed_finder
from swift_guard.patching.locating import FINDER_NAMES
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, MS_SWIFT, installed_version

GATE = Hooks('activation')
INTERFACES = Hooks('interfaces', needs=upstream.INTERFACES)
_ALWAYS = (mode.HOOKS, run_record.HOOKS, given_flags.HOOKS)  # even with every fix off, if they fit
_WARNED = '_SWIFT_GUARD_WARNED'  # inherited, so that a command and its children say it once
_HELP = {'-h', '--help'}


def _backend() -> list[Hooks]:
    if not settings.portable_kernels():
        return []
    from swift_guard import portable

    return portable.hooks()


def _wanted() -> list[Hooks]:
    for setting in settings.ALL:
        setting.get()
    check_disabled_names()
    fixes = [hooks for hooks in innermost_first([*PATCHES, *_ALWAYS]) if hooks.enabled()]
    return [*_backend(), *fixes]  # the backend is innermost: it stands in for the hardware under the fixes


def misfits(with_megatron: bool = True) -> list[str]:
    if 'all' in settings.DISABLE.get():
        return []
    libraries = (MS_SWIFT, MCORE_BRIDGE, MEGATRON_CORE) if with_megatron else (MS_SWIFT,)
    declared = [INTERFACES, *_ALWAYS, *_backend(), *(patch for patch in PATCHES if patch.wanted())]
    return versions.unsupported(*libraries) or fit.misfits(declared, with_megatron)


def caution() -> str | None:
    return None if 'all' in settings.DISABLE.get() else fit.caution(PATCHES)


def installation_problems() -> list[str]:
    """Why a job started with this interpreter would not run patched."""
    check_disabled_names()
    problems = misfits()
    if installed_version(MS_SWIFT.distribution) is None:
        problems.append('ms-swift is not installed. Install swift-guard again, with its dependencies.')
    if not any(type(finder).__name__ in FINDER_NAMES for finder in sys.meta_path):
        problems.append(
            'swift_guard.pth did not run, so jobs would start unpatched. Install swift-guard into site-packages '
            '(not with --target), or call swift_guard.activate() before importing swift.'
        )
    return problems


def _warn_once(text: str | None) -> None:
    if text and local_rank() == 0 and os.environ.get(_WARNED) != text:
        os.environ[_WARNED] = text
        logger.warning(text)


def _choose(*, with_megatron: bool = False) -> None:
    """After a misfit no fix is applied, as they were tested only together."""
    stock, optional = misfits(with_megatron), [*_ALWAYS, *_backend()]
    chosen = [mode.HOOKS, *_backend()] if stock else _wanted()
    chosen = [hooks for hooks in chosen if hooks not in optional or not fit.misfit(hooks, with_megatron)]
    if mode.HOOKS not in chosen:
        mode.refuse_to_train('this ms-swift cannot be stopped short of training')
    if finder := installed_finder():
        finder.use([GATE, *chosen])
    as_stock = 'runs without the fixes, and Megatron training is refused. `swift-guard doctor` says why'
    _warn_once(f'swift-guard does not fit what is installed, so this command {as_stock}.' if stock else caution())


def _refusal(problems: list[str]) -> str:
    tested = f'ms-swift {" and ".join(versions.TESTED)} are tested, with {MCORE_BRIDGE} and {MEGATRON_CORE}.'
    return '\n'.join(['swift-guard does not fit what is installed.', *problems, tested])


@GATE.before_import('swift')
def _check_ms_swift() -> None:
    _choose()
    source.forget(answers=False)


@GATE.before_import('swift.cli._megatron')
def _check_before_any_rank_starts() -> None:
    words = sys.argv[1:]
    if words and words[0] in ('sft', 'pt', 'rlhf') and _HELP.isdisjoint(words):
        has_a_file = words[1:] and words[1].endswith(('.yaml', '.yml', '.json'))  # it may set the ranks' PYTHONPATH
        if problems := misfits(with_megatron=not has_a_file):
            raise SystemExit(_refusal(problems))


@GATE.before_import('mcore_bridge', 'megatron.core')
def _follow_the_import_path() -> None:
    """A script may put a clone on sys.path after `import swift`."""
    names = (MCORE_BRIDGE.distribution, MEGATRON_CORE.distribution)
    before = [*map(installed_version, names)]
    installed_version.cache_clear()
    if [*map(installed_version, names)] != before:
        source.forget(answers=True)
        _choose()


@GATE.before_import('swift.megatron')
def _check_megatron() -> None:
    mode.refuse_to_train()
    _follow_the_import_path()
    script = Path(sys.argv[0] if sys.argv else '')
    is_upstreams = versions.code_folder(MS_SWIFT.distribution) in script.parents
    if problems := misfits():
        if not is_upstreams or (script.stem != 'export' and _HELP.isdisjoint(sys.argv)):
            raise SwiftGuardError(_refusal(problems))
        _choose(with_megatron=True)
    source.forget(answers=False)
    if is_rank_zero() and (warning := versions.unused_megatron_clone()):
        logger.warning(warning)


def _new_finder() -> SwiftGuardFinder:
    finder = SwiftGuardFinder([GATE, *_wanted()])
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
