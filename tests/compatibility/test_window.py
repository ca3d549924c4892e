"""Which ms-swift is let in, and what happens on one that is not."""

import json

import pytest

from tests.harness import long, pretend_clone, release_folder
from tests.harness.checkouts import checkout
from tests.harness.nodes import Nodes, run_python
from tests.harness.ranks import CPU_ENV
from tests.harness.reference import assert_matches, reference_history
from tests.harness.training import argv, train, without

BASE, DPO = 'megatron/trainers/base.py', 'megatron/trainers/dpo_trainer.py'
EDITED = {
    BASE: (r'(    def evaluate\(.*\n)', r'\1        added = 1\n'),
    DPO: (r'(    def loss_func\(.*\n)', r'\1        added = 1\n'),
    'megatron/utils/utils.py': (r'(def get_padding_to\(.*\n)', r'\1    # only a comment\n'),
}
RENAMED = {BASE: ('_pre_hook_enabled', '_hook_is_on'), 'dataset/loader.py': ('hf_load_dataset', 'load_from_hub')}


def patches(env):
    result = run_python('from swift_guard.cli.main import main; raise SystemExit(main(["patches", "--json"]))', env=env)
    return result, {row['name']: row for row in json.loads(result.stdout)['patches']}


@pytest.fixture(scope='module')
def edited(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp('edited'), '4.7.0.dev0', EDITED)


@pytest.fixture(scope='module')
def renamed(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp('renamed'), '4.6.0.dev0', RENAMED)


@pytest.mark.parametrize('previous', [False, True])
def test_the_tested_releases_fit_and_are_known(previous):
    """After a change to a declaration, `make docs` records their functions again."""
    result, rows = patches({'PYTHONPATH': release_folder('ms-swift==4.5.3')} if previous else {})
    assert result.returncode == 0, result.stderr
    assert [row for row in rows.values() if 'differs' in row['reason']] == []


def test_a_newer_checkout_that_fits_is_admitted_with_one_warning(edited):
    result = run_python(
        'import swift, swift_guard, subprocess, sys; print(*swift_guard.active_patches())\n'
        'subprocess.run([sys.executable, "-c", "import swift_guard.activation as a; a._choose()"], check=True)',
        env=edited,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(':swift-guard]') == 1
    differing = 'loss-type, whole-evaluation, watchdog, balance, precompute-reference, dpo-syncs, throughput, timeline'
    assert f'upstream code differs: {differing}.' in result.stderr
    assert 'they stay off: loss-type, whole-evaluation, balance, precompute-reference, dpo-syncs.' in result.stderr
    assert {'watchdog', 'fused-padding', 'loss-type'} & set(result.stdout.split()) == {'watchdog', 'fused-padding'}
    assert patches(edited)[1]['loss-type']['status'] == 'not applicable'


@pytest.mark.long
def test_it_trains(edited, sft, tmp_path):
    assert_matches(train(sft, tmp_path, ranks=2, import_path=[edited['PYTHONPATH']]), reference_history(sft))


def test_a_misfit_stops_the_launcher_with_every_cause(renamed, sft):
    nodes = Nodes(['megatron', 'sft', *argv(sft)], ranks=2, env={**CPU_ENV, **renamed}).wait()
    assert nodes.exit_codes == [1]
    assert 'run sh:' not in nodes.output
    for patch, name in (('preemption', '_pre_hook_enabled'), ('dataset-reader', 'hf_load_dataset')):
        (line,) = (line for line in nodes.output.splitlines() if line.startswith(f'Patch {patch} does not fit'))
        assert f'{name} does not exist' in line
        assert f'SWIFT_GUARD_DISABLE={patch}' in line


def test_it_stops_a_program_too_and_the_way_out_works(renamed):
    assert 'Patch preemption does not fit' in run_python('import swift.megatron', env=renamed).stderr
    result, rows = patches(renamed)
    assert (result.returncode, rows['preemption']['status']) == (1, 'does not fit')
    assert patches({**renamed, **without('preemption', 'dataset-reader')})[0].returncode == 0


@pytest.mark.parametrize('command', ['swift infer', *(long(f'megatron {name}') for name in ('export', 'sft'))])
def test_what_does_not_train_with_megatron_runs_as_stock(renamed, command):
    env = {**CPU_ENV, **renamed, 'NPROC_PER_NODE': 1}
    result = run_python(f'import subprocess; subprocess.run("{command} --help".split(), check=True)', env=env)
    assert result.returncode == 0, result.stderr
    assert 'usage:' in result.stdout
    assert result.stderr.count(':swift-guard]') == 1


def test_an_older_release_is_stock_but_for_megatron(tmp_path):
    env = pretend_clone(tmp_path, 'ms-swift', '4.4.0')
    (tmp_path / 'swift/megatron.py').touch()
    assert run_python('import swift, swift_guard; print(swift_guard.active_patches())', env=env).stdout == '[]\n'
    refused = run_python('import swift.megatron', env=env).stderr
    assert 'ms-swift 4.4.0 is installed, but swift-guard supports ms-swift>=4.5.3' in refused
    assert run_python('import swift.megatron', env={**env, **without('all')}).stderr == ''


@pytest.mark.parametrize('off', ['', 'all'])
def test_plan_never_trains_where_the_launcher_has_changed(sft, tmp_path, off):
    env = checkout(tmp_path, '4.7.0', {'cli/main.py': ('get_torchrun_args', 'launch_arguments')})
    nodes = Nodes(['megatron', 'sft', *argv(sft)], env={**env, **without(off), 'SWIFT_GUARD_MODE': 'plan'}).wait()
    assert nodes.exit_codes == [1]
    assert 'cannot be stopped short of training' in nodes.output
