"""List or clear the cache of parsed and tokenised datasets."""

import json
import time

from swift_guard.data import cache

FORMAT_VERSION = 1


def run(as_json: bool, clear: bool) -> int:
    freed = cache.clear() if clear else 0
    entries = cache.entries()
    if as_json:
        listing = {'folder': str(cache.folder()), 'freed': freed, 'entries': entries}
        print(json.dumps({'format_version': FORMAT_VERSION, **listing}, indent=2))
        return 0
    for entry in entries:
        used = time.strftime('%Y-%m-%d %H:%M', time.localtime(entry['used']))
        print(
            f'{used}  {entry["kind"]:6} {entry["rows"]:>10,} rows {entry["bytes"] / 2**20:9.1f} MiB  {entry["source"]}'
        )
    total = freed if clear else sum(entry['bytes'] for entry in entries)
    print(f'{total / 2**20:.1f} MiB {"cleared from" if clear else "in"} {cache.folder()}')
    return 0
