"""Adapt a test to the installed releases, for the stacks of `make test-stacks`."""

import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import names
from swift_guard.upstream import ARGUMENTS


def has_flag(name):
    return names.exists(f'{ARGUMENTS}.{name}')


def where_known(**flags):
    """Leave out the flags that the installed ms-swift does not have yet."""
    return {name: value for name, value in flags.items() if has_flag(name)}


def needs(name):
    """Mark a test to be skipped where upstream lacks this `module` or `module:Class.member`."""
    return pytest.mark.skipif(not names.exists(name), reason=f'The installed releases have no {name}.')


def needs_flag(name):
    return needs(f'{ARGUMENTS}.{name}')


def needs_fault(patch_name):
    """Mark a test to be skipped where the installed releases do not have this patch's fault."""
    patch = next(each for each in PATCHES if each.name == patch_name)
    return pytest.mark.skipif(not patch.has_fault(), reason=f'The fault of {patch_name} is in {patch.versions}.')
