"""Adapt a test to the installed releases, for the stacks of `make test-stacks`."""

import pytest

from swift_guard.patches import PATCHES
from swift_guard.patching import names
from swift_guard.upstream import ARGUMENTS
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.training import without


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


def assert_fixes_the_import(patch_name, error):
    """Importing ms-swift's trainers fails with this error when the patch is off, and succeeds when it is on."""
    program = 'from swift.megatron.trainers import MegatronDPOTrainer'
    unpatched = run_python(program, env={**CPU_ENV, **without(patch_name)})
    assert error in unpatched.stderr, unpatched.stderr
    patched = run_python(program, env=CPU_ENV)
    assert patched.returncode == 0, patched.stderr
