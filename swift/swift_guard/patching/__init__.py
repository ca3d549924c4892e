"""Declare, verify and apply changes to upstream. Standard library only."""

from swift_guard.patching.declarations import Hooks, Patch
from swift_guard.patching.temporary import Overlay, swapped
from swift_guard.patching.versions import MCORE_BRIDGE, MEGATRON_CORE, Versions

__all__ = ['MCORE_BRIDGE', 'MEGATRON_CORE', 'Hooks', 'Overlay', 'Patch', 'Versions', 'swapped']
