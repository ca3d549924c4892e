"""Decide how much host memory a background save may hold."""

from pathlib import Path

from swift_guard import settings

# Unless the user has set a cap, a save takes at most this fraction of the memory that is free when the save begins.
_FRACTION_OF_FREE_MEMORY = 0.5

# For cgroup v2 and v1: the folder, the files with the limit and the usage, and the prefix of the page cache's entries
# in memory.stat.
_CGROUPS = [
    ('/sys/fs/cgroup', 'memory.max', 'memory.current', ''),
    ('/sys/fs/cgroup/memory', 'memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_'),
]


def cap_bytes() -> int:
    """Return the most bytes of weights that may wait for the disk, on this machine and at this moment."""
    cap = settings.SAVE_MEMORY.get()
    if settings.SAVE_MEMORY.is_set():
        return cap
    return min(cap, int(_FRACTION_OF_FREE_MEMORY * _free_bytes()))


def _free_bytes() -> int:
    """Return the memory that this process can still take, within its container's limit."""
    import psutil

    free = psutil.virtual_memory().available
    for folder, limit_file, usage_file, prefix in _CGROUPS:
        try:
            limit = int(Path(folder, limit_file).read_text())
            usage = int(Path(folder, usage_file).read_text())
            statistics = dict(line.split() for line in Path(folder, 'memory.stat').read_text().splitlines())
            # The usage includes the page cache, which earlier saves have filled, and which the kernel gives up.
            page_cache = int(statistics[f'{prefix}inactive_file']) + int(statistics[f'{prefix}active_file'])
        except (OSError, ValueError, KeyError):  # Without a limit, cgroup v2 shows 'max'.
            continue
        free = min(free, limit - usage + page_cache)
    return max(0, free)
