"""Tell whether this process runs the ms-swift code that the patches are written for."""

import os
import sys

from swift_guard.patching import names
from swift_guard.patching.versions import MS_SWIFT, UNKNOWN, installed_version

V5_PACKAGE = 'swift.dev'
V5_REASON = "This job runs ms-swift 5's new training loop, which swift-guard's fixes do not reach."
# Set once ms-swift is imported, for the workers that multiprocessing spawns: they may never import it themselves.
_IN_MS_SWIFT = '_SWIFT_GUARD_IN_MS_SWIFT'

_uses_v5 = False


def note_ms_swift() -> None:
    """Set an environment variable that tells spawned workers that they belong to an ms-swift job."""
    os.environ[_IN_MS_SWIFT] = '1'


def uses_ms_swift() -> bool:
    """Return whether this process belongs to an ms-swift job. A program that uses Megatron directly does not."""
    spawned_by_a_job = _IN_MS_SWIFT in os.environ and '--multiprocessing-fork' in sys.orig_argv
    return 'swift' in sys.modules or spawned_by_a_job


def launcher_chooses_v5() -> bool:
    """Return whether ms-swift's command line would start its version 5 code."""
    requested = os.environ.get('USE_SWIFT_V5', '').strip().lower() in ('1', 'true', 'yes', 'on')
    return requested and names.exists(V5_PACKAGE)


def note_v5() -> None:
    """Record that this process runs version 5's training loop, which turns the patches off."""
    global _uses_v5
    _uses_v5 = True


def out_of_scope() -> str | None:
    """Say why the patches are not for the code that this process runs. Return None if they are."""
    if _uses_v5:
        return V5_REASON
    version = installed_version(MS_SWIFT.distribution)
    if version not in (None, UNKNOWN) and not MS_SWIFT.match():
        return f'swift-guard is for {MS_SWIFT}, and this environment has {version}.'
    return None
