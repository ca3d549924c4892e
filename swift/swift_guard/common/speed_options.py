"""Tell the user which speed options act in this job, and why the others do not.

A user who sets an option's own variable expects an effect, and gets a warning if there is none. SWIFT_GUARD_FAST=1 asks
only for the options that apply. An option that it leaves off is therefore no warning, but an entry in one list.
"""

from dataclasses import dataclass, field
from typing import Any

from swift_guard.cluster.identity import is_rank_zero
from swift_guard.log import logger, warn_once
from swift_guard.settings import Setting


@dataclass
class _Decisions:
    """What this rank knows about the speed options of the current job."""

    reasons: dict[str, str] = field(default_factory=dict)  # why an option is off, by the name of its variable
    listed: bool = False  # whether the moment for the list has passed


_decisions = _Decisions()


def say_no_effect(setting: Setting[Any], reason: str, *, instead: str = '', logs: bool | None = None) -> None:
    """Note that a speed option does not act in this job, and tell the user once. This starts no collective.

    `reason` completes the sentence "SWIFT_GUARD_X has no effect: ...". `instead` is a sentence that ends the warning.
    Any rank may call this, and rank 0 logs. For a reason that rank 0 cannot know, pass `logs=True` on one other rank.
    """
    is_new = setting.name not in _decisions.reasons
    _decisions.reasons.setdefault(setting.name, reason)
    if logs is None:
        logs = is_rank_zero()
    if not logs:
        return
    if not setting.is_implied():
        warn_once(f'{setting.name} has no effect: {reason}. {instead}'.rstrip())
    elif is_new and (_decisions.listed or not is_rank_zero()):
        logger.info(f'{setting.as_set()} leaves {setting.name} off: {reason}.')
