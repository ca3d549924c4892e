"""List or clear the cache of parsed and tokenised datasets."""

import time

from swift_guard.cli.output import print_json
from swift_guard.datasets import cache


def run(as_json: bool, clear: bool) -> int:
    freed = cache.clear() if clear else 0
    entries = cache.entries()
    if as_json:
        listing = {'folder': str(cache.folder()), 'freed': freed, 'entries': entries}
        print_json(listing)
        return 0
    for entry in entries:
        used = time.strftime('%Y-%m-%d %H:%M', time.localtime(entry['used']))
        print(used, '', '{kind:6} {rows:>10,} rows {0:9.1f} MiB  {source}'.format(entry['bytes'] / 2**20, **entry))
    total = freed if clear else sum(entry['bytes'] for entry in entries)
    print(f'{total / 2**20:.1f} MiB {"cleared from" if clear else "in"} {cache.folder()}')
    return 0
