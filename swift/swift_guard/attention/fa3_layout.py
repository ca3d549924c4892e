"""Find the installed copies of FlashAttention-3's interface file, and choose the one to load.

The file can be installed in two places:

    site-packages/flash_attn_interface.py                 the top-level name
    site-packages/flash_attn_3/flash_attn_interface.py    the packaged name

Each place may hold a full copy, a shim that only re-exports the other place, or nothing. The functions here read these
files but never import them, because an import would register the operators.
"""

from importlib.machinery import ModuleSpec
from pathlib import Path

from swift_guard.patching.locating import find_real_spec

PACKAGE = 'flash_attn_3'
TOP_LEVEL_NAME = 'flash_attn_interface'
PACKAGED_NAME = f'{PACKAGE}.{TOP_LEVEL_NAME}'

# A full copy defines this function. A shim only imports it.
_VARLEN_DEFINITION = b'def flash_attn_varlen_func'


def canonical_name() -> str | None:
    """Return which of FlashAttention-3's two module names to load, or None if neither is installed."""
    candidates = full_copies()
    if not candidates:
        candidates = _installed_files()
    return next(iter(candidates), None)


def full_copies() -> dict[str, ModuleSpec]:
    """Return the installed interface files that do more than re-export, by module name, the preferred one first."""
    copies = {}
    for name, spec in _installed_files().items():
        if _VARLEN_DEFINITION in _read_source(spec):
            copies[name] = spec
    return copies


def copies_differ() -> bool:
    """Return whether two full copies with different contents are installed."""
    contents = {_read_source(spec) for spec in full_copies().values()}
    return len(contents) > 1


def _installed_files() -> dict[str, ModuleSpec]:
    """Return the installed copies and shims, by module name, with the preferred one first."""
    package = find_real_spec(PACKAGE)
    if package is None or not package.submodule_search_locations:
        return {}
    specs = {
        TOP_LEVEL_NAME: find_real_spec(TOP_LEVEL_NAME),
        PACKAGED_NAME: find_real_spec(PACKAGED_NAME, list(package.submodule_search_locations)),
    }

    # pip keeps the top-level file up to date, while the packaged one may be an old copy that was made by hand.
    preference = [TOP_LEVEL_NAME, PACKAGED_NAME]
    if specs[PACKAGED_NAME] and TOP_LEVEL_NAME.encode() in _read_source(package):
        # This package's __init__.py imports the interface. The top-level file imports the package, so loading that
        # file first would be a circular import.
        preference.reverse()

    installed = {}
    for name in preference:
        spec = specs[name]
        if spec is not None:
            installed[name] = spec
    return installed


def _read_source(spec: ModuleSpec) -> bytes:
    """Return the content of a module's file. The result is empty for a package without an __init__.py."""
    if not spec.origin or not Path(spec.origin).is_file():
        return b''
    return Path(spec.origin).read_bytes()
