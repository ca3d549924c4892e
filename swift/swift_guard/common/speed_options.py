"""Tell the user which speed options act in this job, and why the others do not.

A user who sets an option's own variable expects an effect, and gets a warning if there is none. SWIFT_GUARD_FAST=1 asks
only for the options that apply. An option that it leaves off is therefore no warning, but an entry in one list.
"""

from dataclasses import dataclass, field
from typing import Any

from swift_guard import settings
from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger
from swift_guard.patching import Patch, registered_patches, status
from swift_guard.settings import Setting
from swift_guard.upstream import Json


@dataclass
class _Decisions:
    """What this rank knows about the speed options of the current job."""

    reasons: dict[str, str] = field(default_factory=dict)  # why an option is off, by the name of its variable
    listed: bool = False  # whether the moment for the list has passed


_decisions = _Decisions()


def begin_job() -> None:
    """Forget the previous job's decisions. A Python program may train several times in one process."""
    _decisions.reasons.clear()
    _decisions.listed = False


def say_no_effect(setting: Setting[Any], reason: str, *, instead: str = '', logs: bool | None = None) -> None:
    """Note that a speed option does not act in this job, and tell the user once. This starts no collective.

    `reason` completes the sentence "SWIFT_GUARD_X has no effect: ...". `instead` is a sentence that ends the warning.
    Any rank may call this, and rank 0 logs. For a reason that rank 0 cannot know, pass `logs=True` on one other rank.
    """
    if setting.name in _decisions.reasons:
        return
    _decisions.reasons[setting.name] = reason
    if logs is None:
        logs = is_rank_zero()
    if not logs:
        return
    if not setting.is_implied():
        logger.warning(f'{setting.name} has no effect: {reason}. {instead}'.rstrip())
    elif _decisions.listed or not is_rank_zero():  # the list, which rank 0 logs, cannot give this reason
        logger.info(f'{setting.as_set()} leaves {setting.name} off: {reason}.')


def _patches_by_variable() -> dict[str, Patch]:
    """Return the patch of each speed option, by the name of the option's variable."""
    patches = {}
    for patch in registered_patches():
        if patch.setting and patch.setting[0].with_fast:
            patches[patch.setting[0].name] = patch
    return patches


def _why_off(variable: str, patch: Patch) -> str | None:
    if not patch.turned_on():
        return 'its own variable turns it off' if settings.FAST.get() else 'it is not set'
    if not patch.is_on():
        return f'the patch {patch.name} is off. {status.of(patch).reason.removesuffix(".")}'
    return _decisions.reasons.get(variable)


def why_off(setting: Setting[Any]) -> str | None:
    """Return why a speed option does not act in this job, or None if it does as far as this rank knows."""
    return _why_off(setting.name, _patches_by_variable()[setting.name])


def settle() -> Json:
    """Return the options that are on, and the reason for each one that is off. Call this before the first step.

    Under SWIFT_GUARD_FAST=1, rank 0 also logs them on one line.
    """
    _decisions.listed = True
    on = []
    off = {}
    for variable, patch in _patches_by_variable().items():
        reason = _why_off(variable, patch)
        if reason:
            off[variable] = reason
        else:
            on.append(variable)

    if settings.FAST.get() and is_rank_zero():
        on_text = ', '.join(on) or 'none'
        off_text = '; '.join(f'{variable} ({reason})' for variable, reason in off.items()) or 'none'
        logger.info(f'Speed options with {settings.FAST.as_set()}. On: {on_text}. Off: {off_text}.')
    return {'on': on, 'off': off}
