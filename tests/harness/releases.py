"""Adapt a test to the installed releases, for the stacks of `make test-stacks`."""

import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import names
from swift_guard.upstream import ARGUMENTS
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV


def has_flag(name):
    """Return whether the installed ms-swift has this flag."""
    return names.exists(f'{ARGUMENTS}.{name}')


def where_known(**flags):
    """Return the flags, without those that the installed ms-swift does not have yet."""
    return {name: value for name, value in flags.items() if has_flag(name)}


def needs(name):
    """Mark a test to be skipped where upstream lacks this `module` or `module:Class.member`."""
    return pytest.mark.skipif(not names.exists(name), reason=f'The installed releases have no {name}.')


def needs_flag(name):
    """Mark a test to be skipped where the installed ms-swift lacks this flag."""
    return needs(f'{ARGUMENTS}.{name}')


def needs_fault(patch_name):
    """Mark a test to be skipped where the installed releases do not have this patch's fault."""
    patch = next(each for each in PATCHES if each.name == patch_name)
    return pytest.mark.skipif(not patch.has_fault(), reason=f'The fault of {patch_name} is in {patch.versions}.')


def import_trainers(env=()):
    """Import ms-swift's trainers in a new interpreter, and return the finished process."""
    return run_python('from swift.megatron.trainers import MegatronDPOTrainer', env={**CPU_ENV, **dict(env)})
