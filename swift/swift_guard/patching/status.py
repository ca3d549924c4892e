"""Say whether each patch acts in this environment, and why."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.patching import names, profiles, route, tested
from swift_guard.patching.declarations import Hooks, Patch
from swift_guard.patching.temporary import gc_paused
from swift_guard.patching.versions import MS_SWIFT, TESTED, UNKNOWN, installed_version

# `swift-guard patches --json` prints these values.
ON = 'on'
OFF = 'off'
NOT_APPLICABLE = 'not applicable'
INCOMPATIBLE = 'does not fit'
VERSION_UNKNOWN = 'version unknown'
_MAX_NAMED = 3  # incompatibilities of one patch


class Status(NamedTuple):
    state: str
    reason: str
    expected: bool = True  # False where the user may lack a fix without having chosen that


def incompatibility(hooks: Hooks) -> str | None:
    """Describe what upstream lacks, in one sentence."""
    found = hooks.incompatibilities()
    if not found:
        return None
    more = f'; and {len(found) - _MAX_NAMED} more' if len(found) > _MAX_NAMED else ''
    return f'{"; ".join(found[:_MAX_NAMED])}{more}.'


def _without_fault(patch: Patch) -> Status:
    library = patch.versions.distribution
    version = installed_version(library)
    if patch.restores:
        return Status(NOT_APPLICABLE, 'The installed releases do not have its fault.')
    if version == UNKNOWN and not patch.fault_in:
        return Status(VERSION_UNKNOWN, f'{library} does not state its release.', expected=False)
    if version not in (None, UNKNOWN) and not patch.versions.match():
        return Status(NOT_APPLICABLE, f'It is not for {library} {version}.')
    if flaws := incompatibility(patch):
        return Status(INCOMPATIBLE, flaws, expected=False)
    if not patch.fault_in:
        return Status(NOT_APPLICABLE, f'{library} is not installed.')
    function = patch.unknown_functions()[0].partition(':')[2]
    reason = f'It changes numbers, and this version of {function} is not one that it was tested on.'
    return Status(NOT_APPLICABLE, reason, expected=False)


def _why_switched_off(patch: Patch) -> str:
    if patch.named_in_disable():
        return 'SWIFT_GUARD_DISABLE names it.'
    return f'The profile `{settings.PROFILE.get()}` leaves it out.'


def _obstacle(hooks: Hooks) -> Status | None:
    """Find why these hooks cannot run, following their requirements to the first cause."""
    if isinstance(hooks, Patch):
        if hooks.switched_off():
            return Status(OFF, _why_switched_off(hooks))
        if reason := hooks.out_of_scope():
            return Status(NOT_APPLICABLE, reason)
        if not hooks.has_fault():
            return _without_fault(hooks)
    if flaws := incompatibility(hooks):
        return Status(INCOMPATIBLE, flaws, expected=False)
    requirements = hooks.requirements() if isinstance(hooks, Patch) else []
    for other in requirements:
        if cause := _obstacle(other):
            return Status(OFF, f'It needs {other.name}, which is off. {other.name}: {cause.reason}', cause.expected)
    if hooks.withdrawn:
        return Status(OFF, hooks.withdrawn, expected=False)
    return None


def of(patch: Patch) -> Status:
    if obstacle := _obstacle(patch):
        return obstacle
    if patch.setting and not patch.turned_on():
        return Status(OFF, f'{patch.setting[0].name}={patch.setting[1]} turns it on.')
    library = patch.versions.distribution
    note = ' Its upstream code differs from the tested releases.' if differs(patch) else ''
    return Status(ON, f'It is compatible with {library} {installed_version(library)}.{note}')


def used_names(hooks: Hooks) -> list[str]:
    """Everything of the installed upstream that these hooks wrap, swap or need."""
    places = filter(None, map(names.place_of, hooks.required_names()))
    return [*(wrap.target for wrap in hooks.chosen_wraps()), *places]


def differs(hooks: Hooks) -> bool:
    return not all(map(tested.is_as_tested, used_names(hooks)))


def _by_reason(statuses: dict[str, Status]) -> str:
    groups = defaultdict(list)
    for name, status in statuses.items():
        groups[status.reason].append(name)
    return '; '.join(f'{", ".join(members)} ({reason.removesuffix(".")})' for reason, members in groups.items())


@gc_paused()  # the collector would walk the growing syntax trees again and again
def off_patches(patches: Iterable[Patch]) -> dict[str, Status]:
    return {patch.name: of(patch) for patch in patches if not patch.is_on()}


def summary_of_off(patches: Iterable[Patch]) -> str:
    """Name every patch that is off, with the reason, on one line."""
    if profiles.everything_is_disabled():
        return 'all (SWIFT_GUARD_DISABLE names them)'
    return _by_reason(off_patches(patches)) or 'none'


@gc_paused()
def caution(patches: list[Patch]) -> str | None:
    """Warn of fixes that the installed releases turn off, and of an ms-swift that was not tested."""
    if profiles.everything_is_disabled():
        return None
    if reason := route.out_of_scope():
        return None if reason == route.V5_REASON else f'{reason} It runs without the fixes.'
    sentences = []
    version = installed_version(MS_SWIFT.distribution)
    on = [patch for patch in patches if patch.is_on()]
    changed = [patch.name for patch in on if differs(patch)]
    if version and on and (changed or version not in TESTED):
        sentences.append(f'This ms-swift ({version}) is not one that swift-guard was tested on.')
    if changed:
        sentences.append(f'These patches are on, though their upstream code differs: {", ".join(changed)}.')
    wanted = (patch for patch in patches if patch.turned_on())
    lost = [name for name, status in off_patches(wanted).items() if not status.expected]
    if lost:
        sentences.append(f'These fixes are off with the installed releases: {", ".join(lost)}.')
        sentences.append('`swift-guard doctor` says why.')
    return ' '.join(sentences) or None


def _idle_settings(patches: list[Patch]) -> list[str]:
    """Write a warning for each setting that the user has set and that cannot act, with the chain of causes."""
    warnings = []
    for patch in patches:
        set_by_user = [setting for setting in patch.tuned_by if setting.is_changed()]
        if patch.setting and patch.turned_on():
            set_by_user.append(patch.setting[0])
        if set_by_user and not patch.is_on():
            cause = f'the patch {patch.name} is off. {of(patch).reason}'
            warnings += [f'{setting.as_set()} has no effect: {cause}' for setting in set_by_user]
        elif patch.name in settings.ENABLE.get() and not patch.is_on():
            warnings.append(f'SWIFT_GUARD_ENABLE names {patch.name}, but that patch is off. {of(patch).reason}')
    return warnings


def _overridden_names(patches: list[Patch]) -> list[str]:
    """Write a warning for each patch that SWIFT_GUARD_DISABLE names and that a setting keeps on."""
    warnings = []
    for patch in patches:
        keeper = patch.kept_on_by()
        if keeper and keeper.setting and patch.named_in_disable() and patch.is_on():
            setting = keeper.setting[0].as_set()
            warnings.append(f'{patch.name} stays on although SWIFT_GUARD_DISABLE names it, because {setting} needs it.')
    return warnings


def setting_warnings(patches: list[Patch]) -> list[str]:
    """Warn of each SWIFT_GUARD_* variable that does not do what it says."""
    return [*settings.unknown_variables(), *_idle_settings(patches), *_overridden_names(patches)]


def turned_on_settings(patches: list[Patch]) -> list[settings.Setting[Any]]:
    """The opt-in settings that the user has turned on."""
    return [patch.setting[0] for patch in patches if patch.setting and patch.turned_on()]
