"""Tell how much of the host's memory a process can still take."""

from pathlib import Path

# For cgroup v2 and v1: the folder, the files with the limit and the usage, and the prefix of the page cache's entries
# in memory.stat.
_CGROUPS = [
    ('/sys/fs/cgroup', 'memory.max', 'memory.current', ''),
    ('/sys/fs/cgroup/memory', 'memory.limit_in_bytes', 'memory.usage_in_bytes', 'total_'),
]


def available_bytes() -> int:
    """Return the memory that this process can still take without swapping, within its container's limit."""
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
