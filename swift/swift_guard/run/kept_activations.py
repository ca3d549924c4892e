"""What a failure report says about SWIFT_GUARD_KEEP_ACTIVATIONS.

The status of the rank that is to blame has the key `kept_activations`. The diagnosis of an out-of-memory failure then
names the setting, and an automatic restart reads the report and spends less.
"""

import re
from typing import NamedTuple

from swift_guard import settings
from swift_guard.upstream import Json

FORMAT_VERSION = 1
# The part of the budget that is spent, by the number of out-of-memory failures so far. After these, nothing is spent.
_SHARES = (1.0, 0.5, 0.25)

# What the allocators, the drivers and the libraries say when a device is full. 207001 is Ascend's code for that.
_DEVICE_IS_FULL = re.compile(r'(?<!host ran )out of memory|OutOfMemoryError|_ALLOC_FAILED|\b207001\b')
_HOST_IS_FULL = re.compile(r"host ran out of memory|\bMemoryError|Cannot allocate memory|can't allocate memory")


class Spending(NamedTuple):
    """How one launch keeps activations."""

    value: str  # of the setting: `auto` or a size
    turned_on_by: str  # the variable that the user has set, with its value
    reductions: int  # how often the budget has been reduced after an out-of-memory failure

    @property
    def share(self) -> float:
        """The part of the budget that the launch spends."""
        if self.reductions < len(_SHARES):
            return _SHARES[self.reductions]
        return 0.0

    def as_json(self) -> Json:
        return {'format_version': FORMAT_VERSION, **self._asdict()}


def in_report(report: Json) -> Spending | None:
    """Return how the failed launch kept activations. Return None if it did not, or if the format is unknown."""
    stored = (report['cause'] or {}).get('kept_activations')
    if not isinstance(stored, dict) or stored.get('format_version') != FORMAT_VERSION:
        return None
    reductions = stored.get('reductions')
    if not isinstance(reductions, int) or reductions < 0:
        return None
    return Spending(str(stored.get('value')), str(stored.get('turned_on_by')), reductions)


def ran_out_of_memory(report: Json) -> bool:
    """Return whether the memory that holds the activations was full: the device's, or on CPU ranks the host's."""
    error = (report['cause'] or {}).get('error', '')
    text = f'{report["verdict"]}\n{error}'
    if _DEVICE_IS_FULL.search(text):
        return True
    return report.get('device') == 'cpu' and bool(_HOST_IS_FULL.search(text))


def advice_for(report: Json) -> str | None:
    """Return what to do about the setting if it may have caused the failure, and otherwise None."""
    spending = in_report(report)
    if spending is None or not spending.share or not ran_out_of_memory(report):
        return None
    next_share = spending._replace(reductions=spending.reductions + 1).share
    after_restart = 'keeps no activations'
    if next_share:
        after_restart = f'spends only {next_share:.0%} of the budget'
    return (
        f'The job kept activations in spare memory, because of {spending.turned_on_by}. First set '
        f'{settings.KEEP_ACTIVATIONS.name} to a smaller size, or to `off`. An automatic restart {after_restart}.'
    )
