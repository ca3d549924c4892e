import json

from tests.harness import pretend_installed
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV, python_path
from tests.harness.real_te import OLD_TE
from tests.harness.training import without


def doctor(*words, env):
    return run_python(f'from swift_guard.cli.main import main; raise SystemExit(main({["doctor", *words]}))', env=env)


def test_a_healthy_machine_passes():
    result = doctor(env=CPU_ENV)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ('device', 'torch', 'transformer-engine', 'flash-attn', 'megatron-core', 'filelock'):
        assert f'\n{name} ' in f'\n{result.stdout}'
    assert 'every patch fits' in result.stdout


def test_no_accelerator_is_a_fault():
    result = doctor(env={'CUDA_VISIBLE_DEVICES': ''})
    assert result.returncode == 1
    assert 'SWIFT_GUARD_DEVICE=cpu' in result.stdout


def test_freed_operators_and_broken_kernels_are_faults(hopper):
    node = {'PYTHONPATH': python_path(hopper(OLD_TE)), 'FAKE_FAULTS': 'flash_2:segfault'}
    result = doctor('--json', env={**CPU_ENV, **node, **without('flash-attn-single-load')})
    report = json.loads(result.stdout)
    assert (result.returncode, report['ok'], report['format_version']) == (1, False, 1)
    assert report['versions']['transformer-engine'] == OLD_TE
    assert {check['name']: check['status'] for check in report['checks']} == {
        'installation': 'ok',
        'flash_3 files': 'warning',
        'imports': 'ok',
        'operators': 'fault',
        'flash_2': 'fault',
        'flash_3': 'ok',
        'fused': 'ok',
    }


def test_a_broken_ascend_stack_is_explained(tmp_path):
    (tmp_path / 'torch_npu.py').write_text('raise ImportError("libhccl.so: cannot open shared object file")')
    (tmp_path / 'megatron/core').mkdir(parents=True)
    (tmp_path / 'megatron/core/__init__.py').touch()
    pretend_installed(tmp_path, 'torch-npu', '2.1.0')
    result = doctor('--json', env=pretend_installed(tmp_path, 'transformer-engine-torch', '2.12.0'))
    faults = {
        check['name']: check['detail'] for check in json.loads(result.stdout)['checks'] if check['status'] == 'fault'
    }
    assert result.returncode == 1
    assert faults.keys() == {'megatron copies', 'torch_npu', 'mindspeed', 'transformer_engine', 'device'}
    assert str(tmp_path / 'megatron/core') in faults['megatron copies']
    assert 'libhccl.so' in faults['device']
