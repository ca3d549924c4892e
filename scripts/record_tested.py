"""Add the installed ms-swift's functions to those that count as tested. With --fresh, forget the others first."""

import json
import sys

from swift_guard.patches import PATCHES
from swift_guard.patching import source


def record(fresh: bool = False) -> None:
    known = {} if fresh else json.loads(source.TESTED_DIGESTS.read_bytes())['digests']
    for name in {name for patch in PATCHES for name in patch.required_names()}:
        if digest := source.digest(name):
            known[name] = sorted({*known.get(name, ()), digest})
    lines = ',\n'.join(f'{json.dumps(name)}: {json.dumps(known[name])}' for name in sorted(known))
    source.TESTED_DIGESTS.write_text(f'{{"format_version": 1, "digests": {{\n{lines}\n}}}}\n', encoding='utf-8')


if __name__ == '__main__':
    record('--fresh' in sys.argv)
