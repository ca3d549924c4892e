"""The `megatron` command passes signals on, returns the right exit code and leaves no rank running."""

import contextlib
import signal
import sys

import psutil
import pytest

from tests.harness import long
from tests.harness.nodes import Nodes, launch, processes_with
from tests.harness.ranks import CPU_ENV
from tests.harness.training import logged_steps, without
from tests.harness.waiting import wait_until

OFF = without('launcher-signals')
LAUNCHER = "from swift.cli.main import cli_main; cli_main({'sft': 'rank'}, is_megatron=True)"
WAITING_RANK = """
import os, pathlib, subprocess, time
subprocess.Popen(['sleep', '600'], start_new_session=True)
pathlib.Path('ready' + os.environ['RANK']).touch()
time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    """Yield a function that starts upstream's launcher and torchrun, with ranks that only run the given source."""

    def start(source, env=None, **layout):
        (tmp_path / 'rank.py').write_text(source)
        env = {**CPU_ENV, 'JOB': tmp_path, **(env or {})}
        return Nodes([sys.executable, '-c', LAUNCHER, 'sft'], **{'ranks': 2, **layout}, env=env, cwd=tmp_path)

    yield start
    for process in processes_with('JOB', tmp_path):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    'env, number, code',
    [
        (OFF, signal.SIGTERM, -15),
        (None, signal.SIGTERM, 143),
        long(None, signal.SIGINT, 130),
        (None, signal.SIGKILL, -9),
    ],
    ids=['unpatched', 'sigterm', 'sigint', 'sigkill'],
)
def test_no_process_outlives_the_launcher(start, tmp_path, env, number, code):
    nodes = start(WAITING_RANK, env)
    wait_until(lambda: len(list(tmp_path.glob('ready*'))) == 2)
    nodes.launchers[0].send_signal(number)
    assert nodes.wait().exit_codes == [code]
    if env is OFF:
        assert len(processes_with('JOB', tmp_path)) == 5
    else:
        wait_until(lambda: not processes_with('JOB', tmp_path), 60)


@pytest.mark.parametrize('env, code', [(OFF, 1), (None, 139)], ids=['unpatched', 'patched'])
def test_the_launcher_exits_with_the_code_of_the_failed_rank(start, env, code):
    assert start('import ctypes; ctypes.string_at(0)', env).wait().exit_codes == [code]


@pytest.mark.long
def test_sigterm_to_one_nodes_launcher_saves_and_stops_both(resumable, tmp_path):
    flags = {**resumable, 'train_iters': 400, 'save_steps': 1000, 'output_dir': tmp_path}
    nodes = launch(flags, {'FAULT': 'sigterm,3,1', 'PET_MAX_RESTARTS': 1}, nodes=2).wait()
    assert nodes.exit_codes == [143, 143], nodes.output[-5000:]
    step = len(logged_steps(tmp_path))
    assert all(f'Stopped by SIGTERM after step {step}, and saved' in nodes.log(node) for node in range(2))
    assert [path.name for path in tmp_path.glob('checkpoint-*')] == [f'checkpoint-{step}']
    assert not processes_with('JOB', tmp_path)


UPLOADING_RANK = """
import os, subprocess, sys
subprocess.Popen(['sleep', '600'], start_new_session=True, stderr=subprocess.DEVNULL)
subprocess.Popen(['sleep', '601'], start_new_session=True, env={**os.environ, 'SWIFT_GUARD_LEFTOVERS': 'keep'})
sys.exit(int(os.environ['CODE']))
"""


@pytest.mark.parametrize('code, left', [long(0, ['600', '601']), (1, ['601'])], ids=['success', 'failure'])
def test_an_upload_can_outlive_the_job_and_what_is_ended_is_named(start, tmp_path, code, left):
    nodes = start(UPLOADING_RANK, {'CODE': code}, ranks=1).wait()
    assert nodes.exit_codes == [code]
    assert sorted(process.cmdline()[1] for process in processes_with('JOB', tmp_path)) == left
    assert ('Ending sleep 600 (process' in nodes.output) == bool(code)
    assert 'sleep 601 (process' in nodes.output.partition('Left running: ')[2]


@pytest.mark.parametrize('node', [long(0), 1])
def test_sigterm_in_start_up_restarts_no_node(start, tmp_path, node):
    nodes = start(WAITING_RANK, {'PET_MAX_RESTARTS': 3}, ranks=1, nodes=2)
    wait_until(lambda: len(list(tmp_path.glob('ready*'))) == 2)
    nodes.launchers[node].terminate()
    assert nodes.wait(60).exit_codes == [143, 143]
