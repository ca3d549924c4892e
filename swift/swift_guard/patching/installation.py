"""Would a job started with this interpreter be patched?"""

import sys

from swift_guard.patching.locating import FINDER_NAMES
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, MS_SWIFT, installed_version, unsupported


def installation_problems() -> list[str]:
    problems = unsupported(MS_SWIFT, MCORE_BRIDGE, MEGATRON_CORE)
    if installed_version(MS_SWIFT.distribution) is None:
        problems.append('ms-swift is not installed. Install swift-guard again, with its dependencies.')
    if not any(type(finder).__name__ in FINDER_NAMES for finder in sys.meta_path):
        problems.append(
            'swift_guard.pth did not run, so jobs would start unpatched. Install swift-guard into site-packages '
            '(not with --target), or call swift_guard.activate() before importing swift.'
        )
    return problems
