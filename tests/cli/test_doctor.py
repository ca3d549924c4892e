"""`swift-guard doctor` passes a healthy machine, and explains what is wrong with a broken one."""

import json
import re

import pytest

from swift_guard.cli.main import main
from swift_guard.preflight import doctor as doctor_checks
from tests.harness import fla_node, pretend_clone, pretend_installed
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, in_process, python_path
from tests.harness.real_te import OLD_TE
from tests.harness.training import without


def doctor(*words, env):
    """Run the command in a new interpreter."""
    return run_python(f'from swift_guard.cli.main import main; raise SystemExit(main({["doctor", *words]}))', env=env)


def test_a_healthy_machine_passes():
    result = doctor(env=CPU_ENV)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ('device', 'torch', 'transformer-engine', 'flash-attn', 'megatron-core', 'filelock'):
        assert f'\n{name} ' in f'\n{result.stdout}'
    assert re.search(r'patches: \d+ of \d+ are on: device-placement', result.stdout)
    assert 'lean-head: The patch is off. SWIFT_GUARD_LEAN_HEAD=1 turns it on.' in result.stdout


def test_no_accelerator_is_a_fault():
    result = doctor(env={'CUDA_VISIBLE_DEVICES': ''})
    assert result.returncode == 1
    assert 'SWIFT_GUARD_DEVICE=cpu' in result.stdout


@pytest.mark.long
def test_freed_operators_and_broken_kernels_are_faults(hopper):
    node = {'PYTHONPATH': python_path(hopper(OLD_TE)), 'FAKE_FAULTS': 'flash_2:segfault'}
    result = doctor('--json', env={**CPU_ENV, **node, **without('flash-attn-single-load')})
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report['ok'] is False
    assert report['format_version'] == 1
    assert report['versions']['transformer-engine'] == OLD_TE
    assert {check['name']: check['status'] for check in report['checks'] if 'patch is off' not in check['detail']} == {
        'installation': 'ok',
        'patches': 'ok',
        'flash_3 files': 'warning',
        'imports': 'ok',
        'operators': 'fault',
        'flash_2': 'fault',
        'flash_3': 'ok',
        'fused': 'ok',
        'fla': 'warning',
    }


def test_a_broken_ascend_stack_is_explained(tmp_path):
    (tmp_path / 'torch_npu.py').write_text('raise ImportError("libhccl.so: cannot open shared object file")')
    pretend_clone(tmp_path, 'megatron-core', '0.16.0')
    pretend_installed(tmp_path, 'torch-npu', '2.1.0')
    result = doctor('--json', env=pretend_installed(tmp_path, 'transformer-engine-torch', '2.12.0'))
    checks = {check['name']: check for check in json.loads(result.stdout)['checks']}
    assert result.returncode == 1
    faults = {name for name, check in checks.items() if check['status'] == 'fault'}
    assert faults == {'torch_npu', 'mindspeed', 'transformer_engine', 'device'}
    assert f'Jobs import release 0.16.0 in {tmp_path / "megatron/core"}' in checks['megatron copies']['detail']
    assert 'libhccl.so' in checks['device']['detail']


def check_fla_on_hopper(triton):
    """Return the check `fla` of a machine that seems to have a Hopper GPU and this release of Triton."""
    from types import SimpleNamespace

    import torch

    from swift_guard.patching import versions
    from swift_guard.preflight import linear_attention

    fla_node.load(fla_node.folder(fla_node.NEW_FLA))
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(major=9)
    releases = {'fla-core': fla_node.NEW_FLA, 'triton': triton}
    versions.installed_version = releases.get
    linear_attention.installed_version = releases.get
    return linear_attention.check()


def test_a_triton_that_is_wrong_on_hopper_is_reported():
    assert 'pip install tilelang' in in_process(check_fla_on_hopper, '3.6.0').detail
    assert in_process(check_fla_on_hopper, '3.7.1').status == 'ok'


@pytest.mark.parametrize('profile, lists_the_patch', [('core', False), ('full', True)])
def test_patches_that_the_profile_leaves_out_share_one_line(profile, lists_the_patch, monkeypatch, capsys):
    monkeypatch.setenv('SWIFT_GUARD_PROFILE', profile)
    monkeypatch.setattr(doctor_checks, 'describe_device', lambda: 'cpu')
    monkeypatch.setattr(doctor_checks, 'run_checks', lambda device: doctor_checks._check_patches())
    assert main(['doctor']) == 0
    output = capsys.readouterr().out
    assert ('lean-head: The patch is off' in output) == lists_the_patch
    assert ('`swift-guard patches` lists them' in output) != lists_the_patch
