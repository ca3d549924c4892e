"""Decide which release of each library a job ran on, and remember where that is only assumed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from swift_guard.patching.versions import MCORE_BRIDGE, MS_SWIFT, UNKNOWN, Versions, installed_version, release

# Where a release comes from. These values appear in JSON, so they must not change.
RECORDED = 'recorded'
OPTION = 'option'
ENVIRONMENT = 'environment'
NOWHERE = 'unknown'

_FIRST_WITH_SEPARATE_BRIDGE = '4.1'  # of ms-swift. Release 4.0 has its own copy of what became mcore-bridge 1.0


class Release(NamedTuple):
    version: str | None  # None if it is unknown, or if the run has recorded that the library was not installed
    source: str  # one of the four values above


@dataclass
class Releases:
    """The releases of one job. What its folder records comes first, then the user's option, then this environment."""

    recorded: Mapping[str, str | None] = field(default_factory=dict)
    named_by_user: Mapping[str, str] = field(default_factory=dict)
    # Each library whose release was assumed in an answer. findings.py empties this before each declaration.
    assumed: dict[str, Release] = field(default_factory=dict, init=False)

    def of(self, library: str) -> Release:
        """Return a library's release, and where that comes from."""
        if library == MCORE_BRIDGE.distribution and self._has_built_in_bridge():
            return Release(MCORE_BRIDGE.first, self.of(MS_SWIFT.distribution).source)
        if self.recorded.get(library, UNKNOWN) != UNKNOWN:
            return Release(self.recorded[library], RECORDED)
        if library in self.named_by_user:
            return Release(self.named_by_user[library], OPTION)
        version = installed_version(library)
        if version in (None, UNKNOWN):
            return Release(None, NOWHERE)
        return Release(version, ENVIRONMENT)

    def within(self, versions: Versions) -> bool:
        """Return whether the job's release is in this range. An unknown release may be, so it counts as in range."""
        found = self.of(versions.distribution)
        if found.source != RECORDED:
            self.assumed[versions.distribution] = found
        return found.source == NOWHERE or versions.includes(found.version)

    def _has_built_in_bridge(self) -> bool:
        version = self.of(MS_SWIFT.distribution).version
        return version is not None and release(version) < release(_FIRST_WITH_SEPARATE_BRIDGE)
