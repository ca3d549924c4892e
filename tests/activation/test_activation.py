"""swift-guard turns itself on in every process of an ms-swift job, and stays out of other programs."""

import pytest

from swift_guard import SwiftGuardError, __version__, settings
from tests.harness import pretend_clone
from tests.harness.nodes import run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.training import patches_on, train, without


def test_other_programs_import_nothing_of_ours():
    result = run_python(
        'import json, sys\n'
        'print([name for name in sys.modules if name.startswith("swift_guard")],'
        ' sum("SwiftGuard" in type(finder).__name__ for finder in sys.meta_path))'
    )
    assert result.stdout.split() == ['[]', '1']


def test_a_plain_import_of_swift_loads_no_patch():
    is_loaded = 'print("swift_guard.patches" in sys.modules)'
    result = run_python(f'import sys, swift; {is_loaded}; import swift.utils.env; {is_loaded}')
    assert result.stdout.split() == ['False', 'True'], result.stderr


def test_a_patch_that_cannot_be_loaded_stops_ms_swift_but_not_megatron(tmp_path):
    program = (
        'import sys; sys.modules["swift_guard.datasets.patch_dataset_once"] = None\n'
        'import megatron.core; print("alone")\n'
        'try: import swift.utils.env\nexcept ImportError: pass'
    )
    result = run_python(program, env=pretend_clone(tmp_path, 'megatron-core', '0.11.0'))
    assert result.stdout == 'alone\n'
    assert 'swift-guard is installed but cannot be loaded' in result.stderr


def test_a_program_with_an_old_megatron_and_no_ms_swift_is_left_alone(tmp_path):
    env = {**pretend_clone(tmp_path, 'megatron-core', '0.11.0'), **without('no-such-patch')}
    result = run_python('import megatron.core', env=env)
    assert result.returncode == 0
    assert result.stderr == ''


def test_megatron_is_patched_only_once_ms_swift_is_imported():
    is_patched = 'print(hasattr(schedules.backward_step, "_swift_guard_wraps"))'
    result = run_python(
        f'from megatron.core.pipeline_parallel import schedules; {is_patched}; import swift; {is_patched}', env=CPU_ENV
    )
    assert result.stdout.split() == ['False', 'True'], result.stderr


def test_a_mistyped_patch_name_fails_on_every_import():
    result = run_python('try: import swift\nexcept Exception: pass\nimport swift', env=without('backend-chek'))
    assert "'backend-chek', which is not a patch. Did you mean backend-check?" in result.stderr


WITHOUT_PTH = 'import sys; sys.meta_path[:] = [f for f in sys.meta_path if "SwiftGuard" not in type(f).__name__]\n'


def test_activate_stands_in_for_the_pth_file():
    result = run_python(
        WITHOUT_PTH + 'import swift_guard; print(swift_guard.active_patches() == [])\n'
        'swift_guard.activate(); swift_guard.activate(); print(*swift_guard.active_patches())'
    )
    assert result.stdout.split() == ['True', *patches_on()]


def test_activating_too_late_is_an_error():
    result = run_python(WITHOUT_PTH + 'import swift, swift_guard; swift_guard.activate()')
    assert 'activated too late: swift is already imported' in result.stderr


def test_a_bad_setting_says_what_is_accepted(monkeypatch):
    monkeypatch.setenv('SWIFT_GUARD_DEVICE', 'gpu')
    with pytest.raises(SwiftGuardError, match="SWIFT_GUARD_DEVICE='gpu' is not valid. Set it to `auto` or `cpu`"):
        settings.on_cpu()


def test_a_run_logs_one_line_and_writes_its_record(sft, tmp_path):
    env = {**without('backend-check'), 'SWIFT_GUARD_KERNEL': 'torch'}
    run = train({**sft, 'train_iters': 1}, tmp_path, ranks=2, env=env)
    assert run.job.succeeded().output.count(' is active: ') == 1
    assert 'SWIFT_GUARD_KERNEL is not a swift-guard setting' in run.job.output
    record = run.record
    assert record['format_version'] == 1
    assert record['device'] == 'cpu'
    assert record['kernels'] == 'torch'
    assert record['versions']['ms-swift'] in ('4.5.3', '4.6.0')
    assert record['versions']['swift-guard'] == __version__
    assert record['disabled'] == ['backend-check']
    assert record['patches'] == [name for name in patches_on() if name != 'backend-check']
