"""Which upstream releases are installed, and which we support."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata


@cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.distribution(distribution).version  # not metadata.version, which MindSpeed falsifies
    except metadata.PackageNotFoundError:
        return None


@cache
def release(version: str) -> tuple[int, ...]:
    """`0.16.0rc1+abc` gives (0, 16, 0): vendors' builds of a release count as that release."""
    numbers = re.match(r'\d+(\.\d+)*', version)
    parts = [int(part) for part in numbers.group().split('.')] if numbers else []
    return tuple(parts + [0] * (3 - len(parts)))


@dataclass(frozen=True)
class Versions:
    """Releases of one distribution, from `first` up to but not including `below`."""

    distribution: str
    first: str
    below: str

    def __str__(self) -> str:
        return f'{self.distribution}>={self.first},<{self.below}'

    def match(self) -> bool:
        version = installed_version(self.distribution)
        return version is not None and release(self.first) <= release(version) < release(self.below)


MS_SWIFT = Versions('ms-swift', '4.6.0', '4.6.1')
MCORE_BRIDGE = Versions('mcore-bridge', '1.6.5', '1.7')
MEGATRON_CORE = Versions('megatron-core', '0.16', '0.20')


def unsupported(*required: Versions) -> list[str]:
    """One sentence for each distribution that is installed in a release outside its range."""
    return [
        f'{versions.distribution} {version} is installed, but swift-guard supports {versions}. '
        f"Run `pip install '{versions}'`, or set SWIFT_GUARD_DISABLE=all to run without the fixes."
        for versions in required
        if (version := installed_version(versions.distribution)) and not versions.match()
    ]
