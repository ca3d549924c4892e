"""The digests of the upstream functions that the patches were tested on. `scripts/record_tested.py` writes them."""

import json
from functools import cache
from pathlib import Path

from swift_guard.patching import source
from swift_guard.upstream import Json

FILE = Path(__file__).with_name('tested_digests.json')


@cache
def recorded() -> Json:
    """Return the contents of tested_digests.json.

    `faults` maps each patch to its faulty functions, and each of those to its tested digests. `functions` maps every
    function of ms-swift that a patch uses to its tested digests.
    """
    return json.loads(FILE.read_bytes())


def has_known_fault(patch_name: str, function: str) -> bool:
    """Return whether this function is the same as in a release where the patch's regression test has passed."""
    digests_by_function = recorded()['faults'].get(patch_name, {})
    return source.digest(function) in digests_by_function.get(function, ())


def is_as_tested(name: str) -> bool:
    """Return False for a function of ms-swift that differs from every tested release, and True for any other name."""
    if not name.startswith('swift.'):
        return True
    digest = source.digest(name)
    return digest is None or digest in recorded()['functions'].get(name, ())
