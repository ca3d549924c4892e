"""Whether the installed upstream has everything that a set of hooks declares."""

from collections.abc import Iterable, Iterator

from swift_guard.patching import source
from swift_guard.patching.declarations import Hooks, Patch
from swift_guard.patching.temporary import gc_paused
from swift_guard.patching.versions import MS_SWIFT, TESTED, TESTED_RANGE, UNKNOWN, installed_version


def _flaws(hooks: Hooks, with_megatron: bool) -> Iterator[str]:
    wraps = {wrap.target: wrap for wrap in hooks.wrapped}
    for target in hooks.required_names():
        if not with_megatron and target.startswith(('megatron', 'mcore_bridge')):
            continue
        if (found := source.find(target)) is None:
            yield f'{target} does not exist'
        elif target in wraps and isinstance(found, source.FUNCTIONS):
            mismatch = wraps[target].mismatch(source.parameters(found))
            yield from [f'{target}: {mismatch}'] if mismatch else []


def misfit(hooks: Hooks, with_megatron: bool = True) -> str | None:
    """Without Megatron: a script may yet put another one on the import path."""
    flaws = '; '.join(_flaws(hooks, with_megatron))
    who = f'Patch {hooks.name}' if isinstance(hooks, Patch) else f'`{hooks.name}`'
    return f'{who} does not fit: {flaws}.' if flaws else None


@gc_paused()  # it would walk the growing trees again and again
def misfits(hook_sets: Iterable[Hooks], with_megatron: bool = True) -> list[str]:
    """Each with its way out."""
    return [f'{found} {hooks.remedy()}' for hooks in hook_sets if (found := misfit(hooks, with_megatron))]


def differs(hooks: Hooks) -> bool:
    return not all(map(source.is_as_tested, hooks.required_names()))


def status(patch: Patch) -> tuple[str, str]:
    """Whether it acts in this environment, and why."""
    library, version = patch.versions.distribution, installed_version(patch.versions.distribution)
    if patch.switched_off():
        return 'off', 'SWIFT_GUARD_DISABLE names it.'
    if version == UNKNOWN:
        return 'version unknown', f'{library} does not state its release.'
    if not patch.versions.match():
        return 'not applicable', f'It is for {patch.versions}, and this environment has {version or "none"}.'
    for other, reason in patch.requires.items():
        if not other.enabled():
            return 'off', f'It needs {other.name}: {reason}.'
    if flaws := misfit(patch):
        return 'does not fit', flaws
    if not patch.fault_is_known():
        return 'not applicable', 'It changes numbers, and the code that had its fault differs from the tested releases.'
    if patch.setting and not patch.turned_on():
        return 'off', f'{patch.setting[0].name}={patch.setting[1]} turns it on.'
    note = ' Its upstream code differs from the tested releases.' if differs(patch) else ''
    return 'on', f'It fits {library} {version}.{note}'


@gc_paused()
def caution(patches: Iterable[Patch]) -> str | None:
    """For an ms-swift that fits, and is not one of the tested ones."""
    version = installed_version(MS_SWIFT.distribution) or ''
    changed = [patch for patch in patches if patch.wanted() and differs(patch)]
    if not version or (not changed and TESTED_RANGE.match() and 'dev' not in version):
        return None
    names = ', '.join(patch.name for patch in changed) or 'none'
    text = (
        f'This ms-swift ({version}) is not one that swift-guard was tested on ({", ".join(TESTED)}), but has all that '
        f'the patches need. Patches whose upstream code differs: {names}.'
    )
    held_back = ', '.join(patch.name for patch in changed if not patch.fault_is_known())
    return f'{text} These change numbers, so they stay off: {held_back}.' if held_back else text
