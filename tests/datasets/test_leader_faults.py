"""dataset-once: every rank stops when a leader fails or dies, and no rank gives up on a slow leader."""

import ctypes
import os
import re
import signal
import time
from datetime import timedelta
from functools import cache, partial

import psutil
import pytest

from tests.harness import long
from tests.harness.nodes import Nodes
from tests.harness.preparing import OWN_READING, before_each_row, caches, prepare, sign_in, signed_in, start_preparing
from tests.harness.ranks import CPU_ENV
from tests.harness.training import argv, without
from tests.harness.waiting import wait_until


def test_every_rank_stops_with_the_leaders_error(chat, tmp_path):
    (tmp_path / 'broken.jsonl').write_text('{"messages": [\n{')
    flags = {**chat, 'dataset': tmp_path / 'broken.jsonl'}
    unpatched = prepare(flags, tmp_path, nodes=2, env=without('dataset-once', *OWN_READING))
    assert 'JSON' in unpatched.errors[0]
    assert re.search('Connection (closed|reset) by peer', unpatched.errors[1])
    assert 'JSON' not in unpatched.errors[1]

    job = prepare(flags, tmp_path, nodes=2, ranks=2)
    assert job.exit_codes == [1] * 4
    for error in job.errors:
        assert 'rank 0 on node 0' in error
        assert 'JSON' in error


def stall(folder):
    """Record this process in `folder`, and then hang."""
    sign_in(folder)
    time.sleep(3600)


def node_1_fails_while_node_0_works(folder):
    if os.environ['NODE_RANK'] == '0':
        stall(folder)
    wait_until(lambda: signed_in(folder))
    raise ValueError('a bad row on node 1')


def have_exited(pids):
    """Tell whether none of these stalled processes is still asleep."""
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() == 'sleeping' for pid in pids)


def test_a_working_leader_is_interrupted_by_anothers_error(chat, tmp_path):
    setup = partial(before_each_row, partial(node_1_fails_while_node_0_works, tmp_path / 'workers'))
    job = prepare({**chat, 'strict': True}, tmp_path, setup, nodes=2, node_env={1: caches(tmp_path / '1')})
    for error in job.errors:
        assert 'rank 1 on node 1' in error
        assert 'a bad row on node 1' in error


@pytest.mark.parametrize('victim, message', [(0, 'killed'), (2, 'rank 2 on node 1')])
def test_a_killed_leader_ends_every_rank_and_its_workers(chat, tmp_path, victim, message):
    setup = partial(before_each_row, partial(stall, tmp_path / 'workers'))
    options = {'nodes': 2, 'ranks': 2, 'node_env': {1: caches(tmp_path / '1')}}
    job = start_preparing({**chat, 'dataset_num_proc': 2}, tmp_path, setup, **options)
    try:
        wait_until(lambda: len(signed_in(tmp_path / 'workers')) == 4)
        os.kill(job.processes[victim].pid, signal.SIGKILL)
        wait_until(lambda: have_exited(signed_in(tmp_path / 'workers')), 60)
    finally:
        job.wait(60, grace=60)
    assert len(job.exit_codes) == 4
    assert job.exit_codes[victim] == -signal.SIGKILL
    for survivor in set(range(4)) - {victim}:
        assert job.exit_codes[survivor] == 1
        assert message in job.errors[survivor]


@pytest.mark.parametrize('victim, message', [long(0, 'Lost the connection'), (1, 'rank 1 on node 1')])
def test_a_node_that_stops_responding_ends_the_others(chat, tmp_path, victim, message):
    """Stopping a rank's process group leaves its sockets open, as a power cut would."""
    setup = partial(before_each_row, partial(stall, tmp_path / 'workers'))
    options = {'env': {'SWIFT_GUARD_HEARTBEAT_TIMEOUT': 3}, 'node_env': {1: caches(tmp_path / '1')}}
    job = start_preparing(chat, tmp_path, setup, nodes=2, **options)
    survivor = job.processes[1 - victim]
    try:
        wait_until(lambda: len(signed_in(tmp_path / 'workers')) == 2)
        os.killpg(job.processes[victim].pid, signal.SIGSTOP)
        survivor.join(60)
    finally:
        job.wait(0)
    assert job.exit_codes[1 - victim] in (1, -9)  # its own exit, or its heartbeat process's signal; None is a hang
    assert message in job.log(1 - victim)


STALLING_PLUGIN = """
from functools import partial
from pathlib import Path
from tests.datasets.test_leader_faults import before_each_row, stall
before_each_row(partial(stall, Path(__file__).with_name('workers')))
"""


@pytest.mark.long
def test_under_torchrun_every_node_exits_within_a_minute_of_a_kill(sft, tmp_path, pytestconfig):
    (tmp_path / 'plugin.py').write_text(STALLING_PLUGIN)
    flags = {**sft, 'external_plugins': tmp_path / 'plugin.py', 'dataset_num_proc': 2, 'output_dir': tmp_path / 'out'}
    env = {**CPU_ENV, **caches(tmp_path), 'PYTHONPATH': pytestconfig.rootpath}
    nodes = Nodes(['megatron', 'sft', *argv(flags)], nodes=2, env=env)
    try:
        wait_until(lambda: len(signed_in(tmp_path / 'workers')) == 2)
        all_pids = []
        for launcher in nodes.launchers:
            all_pids += [child.pid for child in psutil.Process(launcher.pid).children(recursive=True)]
        psutil.Process(signed_in(tmp_path / 'workers')[0]).parent().kill()
    finally:
        nodes.wait(60)
    assert nodes.exit_codes == [137, 137]
    assert 'killed' in nodes.log(1)
    wait_until(lambda: have_exited(all_pids), 5)


def be_slow():
    """Make rank 0 slower than the timeout of collectives, both while it loads and while it tokenises."""
    import torch.distributed as dist
    from swift.dataset import DatasetLoader
    from tqdm import tqdm

    from swift_guard.cluster import progress

    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    progress.SHOW_EVERY_SECONDS = 0.5
    load = DatasetLoader.load

    def load_holding_the_gil(*args, **kwargs):
        if dist.get_rank() == 0:
            half_built = tqdm.__new__(tqdm)  # as another thread may find any bar
            time.sleep(0.5)
            half_built.__init__(disable=True)
            ctypes.PyDLL(None).sleep(5)
        return load(*args, **kwargs)

    DatasetLoader.load = load_holding_the_gil
    before_each_row(cache(lambda: time.sleep(2)))


def test_slow_work_outlasts_every_timeout_and_shows_its_progress(chat, tmp_path):
    unpatched = prepare(chat, tmp_path / 'unpatched', be_slow, nodes=2, env=without('dataset-once'))
    assert re.search(r'in safe_ddp_context.*dist.barrier\(.*Timed out waiting 3000ms', unpatched.errors[1], re.DOTALL)

    job = prepare(chat, tmp_path, be_slow, nodes=2, env={'SWIFT_GUARD_HEARTBEAT_TIMEOUT': 3}).succeeded()
    assert 'Waiting for rank 0 on node 0' in job.log(1)
    assert 'Tokenising 0/40' in job.log(1)


def pause_the_job(folder):
    """Suspend every process of the job for 7 s at the leader's first row, as `scontrol suspend` does."""
    import subprocess

    import psutil

    sign_in(folder)

    def pause():
        if not (folder.parent / 'paused').exists():
            (folder.parent / 'paused').touch()
            time.sleep(2)  # every heartbeat process has started
            processes = []
            for pid in signed_in(folder):
                rank = psutil.Process(pid)
                processes += [rank, *rank.children()]
            pids = ' '.join(str(process.pid) for process in processes)
            subprocess.run(['sh', '-c', f'kill -STOP {pids}; sleep 7; kill -CONT {pids}'], start_new_session=True)
            time.sleep(2)

    before_each_row(pause)


def test_a_suspended_job_is_not_taken_for_dead(chat, tmp_path):
    pause = partial(pause_the_job, tmp_path / 'ranks')
    prepare(chat, tmp_path, pause, nodes=2, env={'SWIFT_GUARD_HEARTBEAT_TIMEOUT': 5}).succeeded()
    assert (tmp_path / 'paused').exists()
