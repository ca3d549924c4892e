"""Find a module's code without importing it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

FINDER_NAMES = ('SwiftGuardFinder', 'SwiftGuardBoot')  # the second is defined in swift_guard.pth


def find_real_spec(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """What Python would find without us."""
    for finder in sys.meta_path:
        ours = type(finder).__name__ in FINDER_NAMES
        if not ours and hasattr(finder, 'find_spec') and (spec := finder.find_spec(name, path)):
            return spec
    return None


def package_folder(name: str) -> Path | None:
    """Where a package was imported from, or would be. A bare folder of that name is no package."""
    spec = _spec(name)
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def _spec(name: str) -> ModuleSpec | None:
    if spec := getattr(sys.modules.get(name), '__spec__', None):
        return spec
    if not (parent := name.rpartition('.')[0]):
        return find_real_spec(name)
    above = _spec(parent)
    try:
        return above and find_real_spec(name, list(above.submodule_search_locations or ()))
    except KeyError:  # Python describes a bare folder only once its parent is imported
        return None
