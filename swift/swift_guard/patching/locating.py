"""Find a module's code without importing it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

FINDER_NAMES = ('SwiftGuardFinder', 'SwiftGuardBoot')  # the second is defined in swift_guard.pth


def find_real_spec(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """Return the spec that Python would find without swift-guard."""
    for finder in sys.meta_path:
        if type(finder).__name__ in FINDER_NAMES or not hasattr(finder, 'find_spec'):
            continue
        spec = finder.find_spec(name, path)
        if spec:
            return spec
    return None


def package_folder(name: str) -> Path | None:
    """Return the folder that a package was, or would be, imported from. A folder without `__init__.py` gives None."""
    spec = _spec(name)
    if spec and spec.origin and spec.submodule_search_locations:
        return Path(spec.origin).parent
    return None


def _spec(name: str) -> ModuleSpec | None:
    """Find a module's spec. Unlike `importlib.util.find_spec`, this does not import the parent packages."""
    imported_spec = getattr(sys.modules.get(name), '__spec__', None)
    if imported_spec:
        return imported_spec
    parent = name.rpartition('.')[0]
    if not parent:
        return find_real_spec(name)
    parent_spec = _spec(parent)
    if parent_spec is None:
        return None
    try:
        return find_real_spec(name, list(parent_spec.submodule_search_locations or ()))
    except KeyError:  # Python can describe a folder without `__init__.py` only after its parent is imported
        return None
