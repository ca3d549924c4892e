"""What happens on an ms-swift that differs from the tested one."""

import json
import re

import pytest

from tests.harness import long, pretend_clone, release_folder
from tests.harness.checkouts import checkout
from tests.harness.nodes import Nodes, run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import argv, logged_steps, train, without
from tests.stacks.definitions import CORE_PATCHES

BASE = 'megatron/trainers/base.py'
AUTO_RESUME = {'SWIFT_GUARD_RESUME': 'auto'}
# A later release: harmless lines in three functions, a comment, and two names that have changed.
CHANGES = {
    BASE: ('_pre_hook_enabled', '_hook_is_on'),
    'dataset/loader.py': ('hf_load_dataset', 'load_from_hub'),
    'megatron/trainers/batch_sampler.py': (r'(    def __iter__\(.*\n)', r'\1        added = 1\n'),
    'megatron/trainers/dpo_trainer.py': (r'(    def loss_func\(.*\n)', r'\1        added = 1\n'),
    'megatron/utils/utils.py': (r'(def get_padding_to\(.*\n)', r'\1    # only a comment\n'),
    'pipelines/base.py': (r'(    def main\(.*\n)', r'\1        added = 1\n'),
}
TURNED_OFF = {'dataset-reader', 'loss-type', 'resume-position', 'preemption', 'dpo-syncs', 'tracker-run'}


def patches(env):
    result = run_python('from swift_guard.cli.main import main; raise SystemExit(main(["patches", "--json"]))', env=env)
    assert result.returncode == 0, result.stderr
    return {row['name']: row for row in json.loads(result.stdout)['patches']}


def names_on(rows):
    return {name for name, row in rows.items() if row['status'] == 'on'}


@pytest.fixture(scope='module')
def edited(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp('edited'), '4.6.1', CHANGES)


@pytest.mark.parametrize('previous', [False, True])
def test_on_the_tested_releases_no_fix_is_lost(previous):
    """After a change to a declaration, `make docs` records the functions again."""
    env = {'PYTHONPATH': release_folder('ms-swift==4.5.3')} if previous else {}
    assert run_python('from swift_guard.activation import caution; print(caution())', env=env).stdout == 'None\n'


def test_only_the_patches_that_a_change_touches_go_off(edited):
    rows = patches(edited)
    assert names_on(patches({})) - names_on(rows) == TURNED_OFF
    assert rows['preemption']['status'] == 'does not fit'
    assert rows['loss-type']['status'] == 'not applicable'
    assert 'differs from the tested releases' in rows['watchdog']['reason']


def test_a_renamed_flag_turns_off_only_the_patches_that_read_it(tmp_path):
    env = checkout(tmp_path, '4.6.1', {'megatron/arguments/megatron_args.py': ('use_rslora', 'rank_stabilised')})
    rows = patches(env)
    assert names_on(patches({})) - names_on(rows) == {'lora-flags'}
    assert 'use_rslora does not exist' in rows['lora-flags']['reason']


@pytest.mark.long
def test_a_changed_release_trains_and_one_line_names_every_patch_that_is_off(edited, sft, tmp_path):
    command = ['megatron', 'sft', *argv({**sft, 'output_dir': tmp_path})]
    output = Nodes(command, env={**CPU_ENV, **edited}).wait().succeeded().output
    losses = [step['loss'] for step in logged_steps(tmp_path)]
    assert losses == pytest.approx(reference_history(sft)['loss'], rel=1e-4)

    assert output.count('This ms-swift (4.6.1) is not one that swift-guard was tested on.') == 1
    (line,) = re.findall(r'is active: .*', output)
    off = json.loads((tmp_path / 'swift_guard.json').read_text())['off']
    assert off.keys() > TURNED_OFF
    for name, reason in off.items():
        assert name in line
        assert reason.removesuffix('.') in line


@pytest.mark.long
def test_an_automatic_restart_stops_with_the_reason_and_keeps_the_checkpoints(edited, resumable, tmp_path):
    flags = {**resumable, 'train_iters': 4, 'save_total_limit': 2}
    options = {'env': AUTO_RESUME, 'import_path': [edited['PYTHONPATH']]}
    chain = 'The patch needs resume-position, which is off. resume-position: The patch changes numbers'

    first = train(flags, tmp_path, **options).job.succeeded()
    assert f'SWIFT_GUARD_RESUME=auto has no effect: the patch auto-resume is off. {chain}' in first.output
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob('*')}

    (error,) = train(flags, tmp_path, **options).job.errors
    assert chain in error
    assert f'{tmp_path} holds checkpoints' in error
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob('*')} == saved


def test_an_automatic_restart_stops_too_where_every_patch_is_disabled(resumable, tmp_path):
    (tmp_path / 'v0-20260101-000000/checkpoint-2').mkdir(parents=True)
    flags = {**resumable, 'add_version': True, 'train_iters': 1}
    (error,) = train(flags, tmp_path, env={**AUTO_RESUME, **without('all')}).job.errors
    assert 'cannot resume this job, because the patch auto-resume is off. SWIFT_GUARD_DISABLE names it.' in error


def test_a_job_resumes_where_only_a_requirement_is_disabled(resumable, tmp_path):
    flags = {**resumable, 'train_iters': 2}
    env = {**AUTO_RESUME, **without('resume-position')}
    train(flags, tmp_path, env=env).job.succeeded()
    assert 'Resuming from' in train(flags, tmp_path, env=env).job.succeeded().output


@pytest.mark.parametrize('command', [long('swift infer'), long('megatron export'), long('megatron sft')])
def test_help_works_on_a_changed_release(edited, command):
    env = {**CPU_ENV, **edited, 'NPROC_PER_NODE': 1}
    result = run_python(f'import subprocess; subprocess.run("{command} --help".split(), check=True)', env=env)
    assert result.returncode == 0, result.stderr
    assert 'usage:' in result.stdout


def test_an_older_stack_trains_with_the_core_fixes(sft, tmp_path):
    older = [release_folder(release) for release in ('ms-swift==4.1.3', 'mcore-bridge==1.0.2', 'datasets==3.6.0')]
    run = train(sft, tmp_path, ranks=2, import_path=older)
    assert_matches(run, reference_history(sft))
    assert run.record['versions']['ms-swift'] == '4.1.3'
    assert set(run.record['patches']) >= set(CORE_PATCHES)


def test_ms_swift_3_is_left_alone(tmp_path):
    env = pretend_clone(tmp_path, 'ms-swift', '3.12.6')
    (tmp_path / 'swift/megatron.py').touch()
    result = run_python('import swift.megatron, swift_guard; print(*swift_guard.active_patches())', env=env)
    assert result.stdout.split() == ['fla-modules', 'flash-attn-single-load']
    assert 'swift-guard is for ms-swift>=4.0, and this environment has 3.12.6' in result.stderr


@pytest.mark.parametrize('off', ['', 'all'])
def test_plan_never_trains_where_the_launcher_has_changed(sft, tmp_path, off):
    env = checkout(tmp_path, '4.7.0', {'cli/main.py': ('get_torchrun_args', 'launch_arguments')})
    nodes = Nodes(['megatron', 'sft', *argv(sft)], env={**env, **without(off), 'SWIFT_GUARD_MODE': 'plan'}).wait()
    assert nodes.exit_codes == [1]
    assert 'cannot intercept that command in this release' in nodes.output
