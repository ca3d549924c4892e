"""Declare, verify and apply changes to upstream. Standard library only."""

from swift_guard.patching.declarations import Hooks, LenientHooks, Patch, patch_named, registered_patches
from swift_guard.patching.names import imported, one_of
from swift_guard.patching.temporary import Overlay, swapped
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, Versions

__all__ = [
    'MCORE_BRIDGE',
    'MEGATRON_CORE',
    'Hooks',
    'LenientHooks',
    'Overlay',
    'Patch',
    'Versions',
    'imported',
    'one_of',
    'patch_named',
    'registered_patches',
    'swapped',
]
