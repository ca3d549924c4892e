"""A patch follows the code that will be imported, whatever pip's records or the code's own version say."""

import json
import os
import shutil

import pytest

from swift_guard.patching.versions import code_folder
from tests.harness import pretend_clone, pretend_installed
from tests.harness.nodes import run_python
from tests.harness.releases import needs_fault

RELEASE = "from swift_guard.patching.versions import installed_version; print(installed_version('megatron-core'))"
STATUSES = """
import json
from swift_guard.patches import PATCHES
from swift_guard.patching import status
print(json.dumps({patch.name: status.of(patch) for patch in PATCHES}))
"""


def release(*folders, before=''):
    result = run_python(before + RELEASE, env={'PYTHONPATH': os.pathsep.join(map(str, folders))})
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def statuses(folder):
    result = run_python(STATUSES, env={'PYTHONPATH': folder})
    assert result.returncode == 0, result.stderr
    return {name: f'{state}: {reason}' for name, (state, reason, _) in json.loads(result.stdout).items()}


@pytest.mark.parametrize('record_is_in', ['site', 'clone'])
@pytest.mark.parametrize('cloned, recorded', [('0.16.0', '0.19.2'), ('0.19.2', '0.16.1')])
def test_a_clone_beside_the_records_of_another_release(tmp_path, record_is_in, cloned, recorded):
    pretend_clone(tmp_path / 'clone', 'megatron-core', cloned)
    pretend_installed(tmp_path / record_is_in, 'megatron-core', recorded)
    assert release(tmp_path / 'site', tmp_path / 'clone') == cloned


def test_a_vendors_build_under_another_name(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    pretend_installed(tmp_path, 'vendor-megatron', '3.1')
    assert release(tmp_path) == '0.16.0'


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
    assert release(before=finder) == '0.16.7'


@pytest.fixture
def megatron_copy(tmp_path):
    return shutil.copytree(code_folder('megatron-core'), tmp_path / 'megatron/core')


@needs_fault('sharded-grad-norm')
def test_the_faulty_function_decides_and_not_the_version(megatron_copy, tmp_path):
    (megatron_copy / 'package_info.py').write_text('MAJOR = 0\nMINOR = 99\nPATCH = 0\n')
    assert statuses(tmp_path)['sharded-grad-norm'].startswith('on:')

    (megatron_copy / 'package_info.py').write_text('MAJOR = 0\nMINOR = 16\nPATCH = 1\n')
    layers = megatron_copy / 'tensor_parallel/layers.py'
    first_line = '        super(VocabParallelEmbedding, self).__init__()\n'
    layers.write_text(layers.read_text().replace(first_line, f'{first_line}        self.backported = True\n'))
    found = statuses(tmp_path)
    assert 'was not tested on this version of VocabParallelEmbedding.__init__' in found['sharded-grad-norm']
    assert found['expert-gradients'].startswith('on:')


def test_code_that_does_not_state_its_release_loses_only_the_patches_that_ask(megatron_copy, tmp_path):
    (megatron_copy / 'package_info.py').unlink()
    found = statuses(tmp_path)
    assert found['fp32-optimizer-shards'] == 'version unknown: megatron-core does not state its release.'
    assert found['offload-checkpoint'].startswith('on:')


def test_a_newer_peft_does_not_turn_off_a_fix_of_the_bridge(tmp_path):
    peft = shutil.copytree(code_folder('peft'), tmp_path / 'peft')
    (peft / '__init__.py').write_text('__version__ = "0.22.0"\n')
    assert statuses(tmp_path)['lora-flags'].startswith('on:')


def test_an_old_library_turns_off_the_patch_that_needs_a_newer_one(tmp_path):
    pretend_installed(tmp_path, 'chardet', '5.2.0')
    found = statuses(tmp_path)
    assert "this environment has 5.2.0 (pip install 'chardet>=7.8')" in found['dataset-reader']
    assert found['dataset-once'].startswith('on:')


def test_a_clone_that_a_script_adds_after_importing_swift(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    is_on = 'print("offload-checkpoint" in swift_guard.active_patches())'
    result = run_python(
        f'import swift, swift_guard, sys; {is_on}; sys.path.insert(0, {str(tmp_path)!r}); import megatron.core; {is_on}'
    )
    assert result.stdout.split() == ['True', 'False'], result.stderr


def test_a_clone_that_only_megatron_lm_path_names_is_reported(tmp_path):
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    code = 'from swift_guard.patching.versions import unused_megatron_clone; print(unused_megatron_clone())'
    assert 'has no effect' in run_python(code, env={'MEGATRON_LM_PATH': tmp_path}).stdout
    assert run_python(code, env={'MEGATRON_LM_PATH': tmp_path, 'PYTHONPATH': tmp_path}).stdout == 'None\n'
