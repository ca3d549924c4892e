"""Say whether each patch acts in this environment, and why."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from swift_guard import settings
from swift_guard.patching import names, profiles, route, tested
from swift_guard.patching.declarations import Patch
from swift_guard.patching.hooks import Hooks
from swift_guard.patching.temporary import gc_paused
from swift_guard.patching.versions import MS_SWIFT, TESTED, UNKNOWN, installed_version

# `swift-guard patches --json` prints these values, so they must not change.
ON = 'on'
OFF = 'off'
NOT_APPLICABLE = 'not applicable'
INCOMPATIBLE = 'does not fit'
VERSION_UNKNOWN = 'version unknown'

_MAX_NAMED = 3  # how many incompatibilities of one patch a message names


class Status(NamedTuple):
    """Whether a patch is on, and why."""

    state: str  # one of the values above
    reason: str  # one or more sentences
    expected: bool = True  # False where the user may lack a fix without having chosen that


def of(patch: Patch) -> Status:
    """Return a patch's status in this process."""
    obstacle = _obstacle(patch)
    if obstacle:
        return obstacle
    if patch.setting and not patch.turned_on():
        setting, value = patch.setting
        return Status(OFF, f'{setting.name}={value} turns it on.')
    library = patch.versions.distribution
    reason = f'The patch is compatible with {library} {installed_version(library)}.'
    if differs(patch):
        reason += ' The upstream code that it uses differs from the tested releases.'
    return Status(ON, reason)


def _obstacle(hooks: Hooks) -> Status | None:
    """Find why these hooks cannot run, following their requirements to the first cause. Return None if they can."""
    requirements = []
    if isinstance(hooks, Patch):
        if hooks.switched_off():
            return Status(OFF, _why_switched_off(hooks))
        out_of_scope = hooks.out_of_scope()
        if out_of_scope:
            return Status(NOT_APPLICABLE, out_of_scope)
        if not hooks.has_fault():
            return _status_without_fault(hooks)
        requirements = hooks.requirements()

    lacking = incompatibility(hooks)
    if lacking:
        return Status(INCOMPATIBLE, lacking, expected=False)
    for required in requirements:
        cause = _obstacle(required)
        if cause:
            reason = f'The patch needs {required.name}, which is off. {required.name}: {cause.reason}'
            return Status(OFF, reason, cause.expected)
    if hooks.withdrawn:
        return Status(OFF, hooks.withdrawn, expected=False)
    return None


def _why_switched_off(patch: Patch) -> str:
    if patch.named_in_disable():
        return 'SWIFT_GUARD_DISABLE names it.'
    return f'The profile `{settings.PROFILE.get()}` leaves it out.'


def _status_without_fault(patch: Patch) -> Status:
    """Explain why the installed code is not known to have this patch's fault."""
    library = patch.versions.distribution
    version = installed_version(library)
    if patch.restores:
        return Status(NOT_APPLICABLE, 'The installed releases do not have the fault.')
    if version == UNKNOWN and not patch.fault_in:
        return Status(VERSION_UNKNOWN, f'{library} does not state its release.', expected=False)
    if version not in (None, UNKNOWN) and not patch.versions.match():
        return Status(NOT_APPLICABLE, f'The patch is not for {library} {version}.')
    lacking = incompatibility(patch)
    if lacking:
        return Status(INCOMPATIBLE, lacking, expected=False)
    if not patch.fault_in:
        return Status(NOT_APPLICABLE, f'{library} is not installed.')
    function = patch.unknown_functions()[0].partition(':')[2]
    reason = f'The patch changes numbers such as losses or gradients, and was not tested on this version of {function}.'
    return Status(NOT_APPLICABLE, reason, expected=False)


def incompatibility(hooks: Hooks) -> str | None:
    """Describe in one sentence what the installed source lacks. Return None if it lacks nothing."""
    problems = hooks.incompatibilities()
    if not problems:
        return None
    named = problems[:_MAX_NAMED]
    if len(problems) > _MAX_NAMED:
        named.append(f'and {len(problems) - _MAX_NAMED} more')
    return '; '.join(named) + '.'


def used_names(hooks: Hooks) -> list[str]:
    """Return everything in the installed upstream that these hooks wrap, swap or need."""
    used = [wrap.target for wrap in hooks.chosen_wraps()]
    for name in hooks.required_names():
        place = names.place_of(name)
        if place:
            used.append(place)
    return used


def differs(hooks: Hooks) -> bool:
    """Return whether a function that these hooks use differs from every tested release of ms-swift."""
    return not all(tested.is_as_tested(name) for name in used_names(hooks))


# The checks parse upstream's source. The garbage collector would walk the growing syntax trees again and again.
@gc_paused()
def off_patches(patches: Iterable[Patch]) -> dict[str, Status]:
    """Return the status of each patch that is off, by its name."""
    return {patch.name: of(patch) for patch in patches if not patch.is_on()}


def summary_of_off(patches: Iterable[Patch]) -> str:
    """Name every patch that is off, on one line. Patches with the same reason are named together."""
    if profiles.everything_is_disabled():
        return 'all (SWIFT_GUARD_DISABLE names them)'
    names_by_reason = defaultdict(list)
    for name, status in off_patches(patches).items():
        names_by_reason[status.reason].append(name)
    groups = []
    for reason, patch_names in names_by_reason.items():
        groups.append(f'{", ".join(patch_names)} ({reason.removesuffix(".")})')
    return '; '.join(groups) or 'none'


@gc_paused()
def caution(patches: list[Patch]) -> str | None:
    """Return a warning if this ms-swift was not tested, or if the installed releases turn off a fix."""
    if profiles.everything_is_disabled():
        return None
    out_of_scope = route.out_of_scope()
    if out_of_scope == route.V5_REASON:
        return None  # such a job gets a warning of its own
    if out_of_scope:
        return f'{out_of_scope} The job runs without the fixes. To get them, install a supported release of ms-swift.'

    sentences = []
    version = installed_version(MS_SWIFT.distribution)
    patches_on = [patch for patch in patches if patch.is_on()]
    on_changed_code = [patch.name for patch in patches_on if differs(patch)]
    if version and patches_on and (on_changed_code or version not in TESTED):
        sentences.append(f'This ms-swift ({version}) is not one that swift-guard was tested on.')
    if on_changed_code:
        sentences.append(
            f'These patches are on, though their upstream code differs: {", ".join(on_changed_code)}. '
            'If one of them causes an error, turn it off with SWIFT_GUARD_DISABLE.'
        )

    # SWIFT_GUARD_FAST=1 asks only for the options that can run. The job's list of speed options names the others.
    wanted = [patch for patch in patches if not patch.setting or patch.set_explicitly()]
    unexpectedly_off = [name for name, status in off_patches(wanted).items() if not status.expected]
    if unexpectedly_off:
        sentences.append(f'These fixes are off with the installed releases: {", ".join(unexpectedly_off)}.')
        sentences.append('`swift-guard doctor` says why.')
    return ' '.join(sentences) or None


def setting_warnings(patches: list[Patch]) -> list[str]:
    """Return a warning for each SWIFT_GUARD_* variable that will not do what the user expects."""
    return [*settings.unknown_variables(), *_settings_without_effect(patches), *_overridden_names(patches)]


def _settings_without_effect(patches: list[Patch]) -> list[str]:
    """Return a warning for each setting that the user has set and whose patch is off, with the chain of causes."""
    warnings = []
    for patch in patches:
        set_by_user = [setting for setting in patch.tuned_by if setting.is_changed()]
        if patch.setting and patch.set_explicitly():
            set_by_user.append(patch.setting[0])
        if set_by_user and not patch.is_on():
            cause = f'the patch {patch.name} is off. {of(patch).reason}'
            warnings += [f'{setting.as_set()} has no effect: {cause}' for setting in set_by_user]
        elif patch.name in settings.ENABLE.get() and not patch.is_on():
            warnings.append(f'SWIFT_GUARD_ENABLE names {patch.name}, but that patch is off. {of(patch).reason}')
    return warnings


def _overridden_names(patches: list[Patch]) -> list[str]:
    """Return a warning for each patch that SWIFT_GUARD_DISABLE names and that a setting keeps on."""
    warnings = []
    for patch in patches:
        requester = patch.kept_on_by()
        if requester and requester.setting and patch.named_in_disable() and patch.is_on():
            setting = requester.setting[0].as_set()
            warnings.append(
                f'{patch.name} stays on although SWIFT_GUARD_DISABLE names it, because {setting} needs it. '
                'To turn the patch off, turn that setting off too.'
            )
    return warnings


def turned_on_settings(patches: list[Patch]) -> list[settings.Setting[Any]]:
    """Return the opt-in settings that the user has turned on, without those that SWIFT_GUARD_FAST=1 implies."""
    turned_on = [patch.setting[0] for patch in patches if patch.setting and patch.set_explicitly()]
    if settings.FAST.get():
        turned_on.append(settings.FAST)
    return turned_on
