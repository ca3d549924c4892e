"""examples/slurm.sbatch under a real Slurm. These tests skip themselves without Slurm and root."""

import shlex
import time

import pytest

from tests.harness import ROOT, slurm
from tests.harness.nodes import BIN
from tests.harness.ranks import CPU_ENV
from tests.harness.training import argv
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture(scope='module')
def cluster(tmp_path_factory):
    with slurm.running(tmp_path_factory.mktemp('slurm')) as started:
        yield started


@pytest.fixture
def submit(cluster, resumable, tmp_path):
    """Return a function that submits the example, without its line for GPUs.

    That function returns the job's number, and a function that reads the job's log.
    """
    lines = (ROOT / 'examples/slurm.sbatch').read_text().splitlines(keepends=True)
    (tmp_path / 'job.sbatch').write_text(''.join(line for line in lines if '--gpus-per-node' not in line))
    flags = {**resumable, 'train_iters': 5000, 'save_steps': 5000, 'output_dir': tmp_path / 'out'}
    flags['external_plugins'] = ROOT / 'tests/harness/fault_plugin.py'
    (tmp_path / 'train.sh').write_text(f'exec {shlex.join([str(BIN / "megatron"), "sft", *argv(flags)])}')
    log = tmp_path / 'log'
    numbers = []

    def run(*options):
        command = ['sbatch', '--parsable', '--nodes=2', f'--output={log}', *options, tmp_path / 'job.sbatch']
        numbers.append(cluster.run(*command, tmp_path / 'train.sh', env={**CPU_ENV, 'NPROC_PER_NODE': 1}))
        return numbers[-1], lambda: log.read_text(errors='replace') if log.exists() else ''

    yield run
    cluster.run('scancel', '--quiet', *numbers)
    wait_until(lambda: not cluster.run('squeue', '--noheader'))


def test_the_notice_saves_and_requeues_and_scancel_is_final(cluster, submit):
    number, log = submit()
    wait_until(lambda: "'iteration': '3/" in log())
    cluster.run('scancel', '--signal=TERM', number)  # to the steps only, as --signal sends it
    wait_until(lambda: cluster.job(number)['JobState'] == 'PENDING')
    assert log().count('Stopped by SIGTERM after step') == 2
    time.sleep(5)  # Slurm refuses a start in the second in which it revoked the job's credential
    cluster.run('scontrol', 'update', f'JobId={number}', 'StartTime=now')
    wait_until(lambda: "'iteration'" in log().partition('Resuming from')[2], 400)

    cluster.run('scancel', number)
    wait_until(lambda: cluster.job(number)['JobState'] != 'COMPLETING')
    time.sleep(3)
    assert cluster.job(number)['JobState'] == 'CANCELLED'
    assert cluster.job(number)['Restarts'] == '1'
    assert log().count('Stopped by SIGTERM after step') == 4


def test_a_time_limit_within_the_notice_is_refused(cluster, submit):
    number, log = submit('--time=10')
    wait_until(lambda: cluster.job(number)['JobState'] == 'FAILED')
    assert cluster.job(number)['ExitCode'] == '2:0'
    assert cluster.job(number)['Restarts'] == '0'
    assert 'Raise --time' in log()
