"""List or clear the cache of parsed and tokenised datasets."""

import time

from swift_guard.cli.output import print_json
from swift_guard.datasets import cache
from swift_guard.upstream import Json

_MIB = 2**20


def run(as_json: bool, clear: bool) -> int:
    """Print the cache's entries and their total size. With `clear`, delete the entries first."""
    freed_bytes = cache.clear() if clear else 0
    entries = cache.entries()
    if as_json:
        print_json({'folder': str(cache.folder()), 'freed': freed_bytes, 'entries': entries})
        return 0
    for entry in entries:
        _print_entry(entry)
    if clear:
        print(f'{freed_bytes / _MIB:.1f} MiB cleared from {cache.folder()}')
    else:
        total_bytes = sum(entry['bytes'] for entry in entries)
        print(f'{total_bytes / _MIB:.1f} MiB in {cache.folder()}')
    return 0


def _print_entry(entry: Json) -> None:
    last_used = time.strftime('%Y-%m-%d %H:%M', time.localtime(entry['used']))
    size = f'{entry["rows"]:>10,} rows {entry["bytes"] / _MIB:9.1f} MiB'
    print(f'{last_used}  {entry["kind"]:6} {size}  {entry["source"]}')
