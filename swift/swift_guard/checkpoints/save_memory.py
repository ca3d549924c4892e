"""Decide how much host memory a background save may hold."""

from swift_guard import settings
from swift_guard.common import host_memory

# Unless the user has set a cap, a save takes at most this fraction of the memory that is free when the save begins.
_FRACTION_OF_FREE_MEMORY = 0.5


def cap_bytes() -> int:
    """Return the most bytes of weights that may wait for the disk, on this machine and at this moment."""
    cap = settings.SAVE_MEMORY.get()
    if settings.SAVE_MEMORY.is_set():
        return cap
    return min(cap, int(_FRACTION_OF_FREE_MEMORY * host_memory.available_bytes()))
