"""Declare, verify and apply changes to upstream. Standard library only."""

from swift_guard.patching.declarations import Hooks, Patch
from swift_guard.patching.versions import Versions

__all__ = ['Hooks', 'Patch', 'Versions']
