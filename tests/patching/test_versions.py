"""Releases are those of the code that will be imported, whatever pip's records say."""

import json
import os

import pytest

from tests.harness import pretend_clone, pretend_installed
from tests.harness.nodes import run_python

FIXES_FOR_0_16 = ('expert-gradients', 'replicated-grad-norm', 'sharded-grad-norm', 'resume-precision-aware')
STATUSES = """
import json
from swift_guard.patches import PATCHES
from swift_guard.patching.versions import installed_version
from swift_guard.patching import fit
fit.misfit = lambda patch: None  # these clones hold nothing but their release
found = {each.name: fit.status(each)[0] for each in PATCHES if each.versions.distribution == 'megatron-core'}
print(json.dumps({'release': installed_version('megatron-core'), **found}))
"""


def statuses(*folders, before=''):
    result = run_python(before + STATUSES, env={'PYTHONPATH': os.pathsep.join(map(str, folders))})
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    return found['release'], {found[name] for name in FIXES_FOR_0_16}


@pytest.mark.parametrize('record_is_in', ['site', 'clone'])
def test_a_0_16_clone_beside_the_records_of_0_19(tmp_path, record_is_in):
    pretend_clone(tmp_path / 'clone', 'megatron-core', '0.16.0')
    pretend_installed(tmp_path / record_is_in, 'megatron-core', '0.19.2')
    assert statuses(tmp_path / 'site', tmp_path / 'clone') == ('0.16.0', {'on'})


def test_a_0_19_clone_beside_the_records_of_0_16(tmp_path):
    pretend_clone(tmp_path / 'clone', 'megatron-core', '0.19.2')
    pretend_installed(tmp_path / 'site', 'megatron-core', '0.16.1')
    assert statuses(tmp_path / 'site', tmp_path / 'clone') == ('0.19.2', {'not applicable'})


def test_a_vendors_build_under_another_name(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    pretend_installed(tmp_path, 'vendor-megatron', '3.1')
    assert statuses(tmp_path) == ('0.16.0', {'on'})


def test_an_editable_checkout_that_a_finder_serves(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.7')
    finder = f"""
import sys
from importlib.machinery import PathFinder
class Editable:
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{str(tmp_path / 'megatron')!r}]) if name == 'megatron.core' else None
sys.meta_path.insert(0, Editable)
"""
    assert statuses(before=finder) == ('0.16.7', {'on'})


def test_code_that_does_not_state_its_release_is_an_error(tmp_path):
    env = pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    (tmp_path / 'megatron/core/package_info.py').unlink()
    assert statuses(tmp_path) == ('unknown', {'version unknown'})
    assert (
        f'The megatron-core in {tmp_path}/megatron/core does not state'
        in run_python('import swift.megatron', env=env).stderr
    )


@pytest.mark.parametrize('release, active', [('0.16.0', True), ('0.19.2', False)])
def test_a_clone_that_a_script_adds_after_importing_swift(tmp_path, release, active):
    pretend_clone(tmp_path, 'megatron-core', release)
    result = run_python(
        f'import swift, swift_guard, sys; sys.path.insert(0, {str(tmp_path)!r})\n'
        'import megatron.core; print("expert-gradients" in swift_guard.active_patches())'
    )
    assert result.stdout.split() == [str(active)], result.stderr


def test_a_clone_that_only_megatron_lm_path_names_is_reported(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    code = 'from swift_guard.patching.versions import unused_megatron_clone; print(unused_megatron_clone())'
    assert 'has no effect' in run_python(code, env={'MEGATRON_LM_PATH': tmp_path}).stdout
    assert run_python(code, env={'MEGATRON_LM_PATH': tmp_path, 'PYTHONPATH': tmp_path}).stdout == 'None\n'
