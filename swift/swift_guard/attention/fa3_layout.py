"""Where FlashAttention-3's interface is installed, and which copy should serve both of its names."""

from importlib.machinery import ModuleSpec
from pathlib import Path

from swift_guard.patching.locating import find_real_spec

PACKAGE = 'flash_attn_3'
TOP_LEVEL = 'flash_attn_interface'
PACKAGED = f'{PACKAGE}.{TOP_LEVEL}'


def _source(spec: ModuleSpec | None) -> bytes:
    return Path(spec.origin).read_bytes() if spec and spec.origin and Path(spec.origin).is_file() else b''


def _installed() -> dict[str, ModuleSpec]:
    """Without importing anything. The top-level file comes first, as it is the one that pip keeps current."""
    package = find_real_spec(PACKAGE)
    if package is None or not package.submodule_search_locations:
        return {}
    specs = {
        TOP_LEVEL: find_real_spec(TOP_LEVEL),
        PACKAGED: find_real_spec(PACKAGED, list(package.submodule_search_locations)),
    }
    if specs[PACKAGED] and TOP_LEVEL.encode() in _source(package):
        # The top-level file imports the package, which here would import that half-run file back.
        specs = dict(reversed(specs.items()))
    return {name: spec for name, spec in specs.items() if spec}


def full_copies() -> dict[str, ModuleSpec]:
    """The installed files that are not re-export shims."""
    return {name: spec for name, spec in _installed().items() if b'def flash_attn_varlen_func' in _source(spec)}


def copies_differ() -> bool:
    return len({_source(spec) for spec in full_copies().values()}) > 1


def canonical_name() -> str | None:
    return next(iter(full_copies() or _installed()), None)
