"""Which patches the user has chosen, through SWIFT_GUARD_PROFILE, SWIFT_GUARD_ENABLE and SWIFT_GUARD_DISABLE."""

from typing import Literal

from swift_guard import settings

Group = Literal['core', 'results', 'crashes', 'supervision', 'convenience', 'speed']
# Each patch belongs to one group.
GROUPS: dict[Group, str] = {
    'core': 'Device placement, rank-0 dataset preparation, the flash-attention guard, and support for new releases',
    'results': 'Fixes of wrong gradients, losses, evaluations, saved models and resumes',
    'crashes': 'Fixes of crashes',
    'supervision': 'Detection of hangs, failures and signals, and automatic resume',
    'convenience': 'Early checks, warnings and throughput figures',
    'speed': 'The same training in less time or memory',
}
# Each profile turns on some groups.
PROFILES: dict[str, tuple[Group, ...]] = {
    'core': ('core',),
    'correctness': ('core', 'results', 'crashes'),
    'full': tuple(GROUPS),
}


def enabled_by_user(name: str, group: Group) -> bool:
    """Return whether SWIFT_GUARD_ENABLE names this patch or its group."""
    enabled = settings.ENABLE.get()
    return name in enabled or group in enabled


def disabled_by_user(name: str, group: Group) -> bool:
    """Return whether SWIFT_GUARD_DISABLE turns this patch off, given what SWIFT_GUARD_ENABLE says.

    The most specific word decides: the patch's name, then its group, then `all`. If both variables have that word,
    disabling wins.
    """
    disabled = settings.DISABLE.get()
    if not disabled:
        return False
    for word in (name, group, 'all'):
        if word in disabled:
            return True
        if word in settings.ENABLE.get():
            return False
    return False


def in_profile(group: Group) -> bool:
    return group in PROFILES[settings.PROFILE.get()]


def everything_is_disabled() -> bool:
    return 'all' in settings.DISABLE.get() and not settings.ENABLE.get()
