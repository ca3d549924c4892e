"""The only code that changes upstream on the training path, one file per fix. These import torch only when called."""

from importlib import import_module

from swift_guard.checkpoints import hook_resume_guard
from swift_guard.flags import hook_given_flags, hook_mode
from swift_guard.patching import Patch, declarations
from swift_guard.patching.catalogue import NAMES, RETIRED, check_chosen_names, module_name
from swift_guard.telemetry import hook_run_record

__all__ = ['ALWAYS', 'AREAS', 'PATCHES', 'RETIRED', 'check_chosen_names']


def _load(name: str) -> Patch:
    patch = import_module(module_name(name)).PATCH
    patch.name = name
    return patch


AREAS = {area: [_load(name) for name in names] for area, names in NAMES.items()}
PATCHES = [patch for patches in AREAS.values() for patch in patches]
# These hooks stay active even with SWIFT_GUARD_DISABLE=all.
ALWAYS = (hook_mode.HOOKS, hook_run_record.HOOKS, hook_given_flags.HOOKS, hook_resume_guard.HOOKS)
declarations.register([*PATCHES, *ALWAYS])
