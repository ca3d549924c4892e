"""The digests of the upstream functions that the patches were tested on. `scripts/record_tested.py` writes them."""

import json
from functools import cache
from pathlib import Path

from swift_guard.patching import source
from swift_guard.upstream import Json

FILE = Path(__file__).with_name('tested_digests.json')


@cache
def recorded() -> Json:
    """`faults` maps a patch to its faulty functions' digests. `functions` has all that the patches use of ms-swift."""
    return json.loads(FILE.read_bytes())


def has_known_fault(patch_name: str, function: str) -> bool:
    """Whether this function is the same as in a release where the patch's regression test has passed."""
    return source.digest(function) in recorded()['faults'].get(patch_name, {}).get(function, ())


def is_as_tested(name: str) -> bool:
    """False only for a function of ms-swift that differs from every tested release."""
    if not name.startswith('swift.'):
        return True
    digest = source.digest(name)
    return digest is None or digest in recorded()['functions'].get(name, ())
