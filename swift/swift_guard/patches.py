"""Load every patch.

Each patch is a `patch_*.py` file in its feature's folder, and `patching/catalogue.py` lists their names. Loading a
patch only declares it. The import finder applies it later, when upstream's module is imported.
"""

from importlib import import_module
from itertools import chain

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


AREAS = {area: list(map(_load, names)) for area, names in NAMES.items()}
PATCHES = list(chain.from_iterable(AREAS.values()))
# These hooks stay active even with SWIFT_GUARD_DISABLE=all.
ALWAYS = (hook_mode.HOOKS, hook_run_record.HOOKS, hook_given_flags.HOOKS, hook_resume_guard.HOOKS)
declarations.register([*PATCHES, *ALWAYS])
