"""The only code that changes upstream on the training path, one file per fix. These import torch only when called."""

from importlib import import_module

from swift_guard.patches.checkpoint import resume_guard
from swift_guard.patches.flags import given_flags
from swift_guard.patches.launcher import mode
from swift_guard.patches.supervise import run_record
from swift_guard.patching import Patch, declarations
from swift_guard.patching.catalogue import NAMES, RETIRED, check_chosen_names

__all__ = ['ALWAYS', 'AREAS', 'PATCHES', 'RETIRED', 'check_chosen_names']


def _load(area: str, name: str) -> Patch:
    patch = import_module(f'{__name__}.{area}.{name.replace("-", "_")}').PATCH
    patch.name = name
    return patch


AREAS = {area: [_load(area, name) for name in names] for area, names in NAMES.items()}
PATCHES = [patch for patches in AREAS.values() for patch in patches]
# These hooks stay active even with SWIFT_GUARD_DISABLE=all.
ALWAYS = (mode.HOOKS, run_record.HOOKS, given_flags.HOOKS, resume_guard.HOOKS)
declarations.register([*PATCHES, *ALWAYS])
