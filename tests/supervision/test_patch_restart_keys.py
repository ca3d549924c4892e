"""Ranks that torchrun has restarted do not read the previous attempt's keys."""

import os
import re
import time

import pytest

from tests.harness.nodes import launch, processes_with
from tests.harness.ranks import Job, free_port, run_ranks
from tests.harness.reference import reference_history
from tests.harness.training import logged_steps, without


def join_and_sum(late_rank):
    import torch
    from swift.utils import init_process_group

    if os.environ['RANK'] == late_rank:
        time.sleep(2)
    init_process_group('gloo', timeout=6)
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    return total.item()


@pytest.mark.parametrize('env, succeeds', [(without('restart-keys'), False), ({}, True)], ids=['unpatched', 'patched'])
def test_restarted_ranks_find_each_other(env, succeeds):
    from torch.distributed import TCPStore

    store = TCPStore('127.0.0.1', free_port(), is_master=True)  # like torchrun's store, this outlives the ranks
    env = {**env, 'MASTER_PORT': store.port, 'TORCHELASTIC_USE_AGENT_STORE': True, 'TORCHELASTIC_MAX_RESTARTS': 2}
    run_ranks(join_and_sum, None, nodes=2, env=env).succeeded()
    late_ranks = '01' if succeeds else '01' * 4  # on a busy machine the other rank may be later still
    restarts = (Job(join_and_sum, late_rank, nodes=2, env=env).wait(60, grace=5) for late_rank in late_ranks)
    if succeeds:
        assert [job.results for job in restarts] == [[2, 2]] * 2
    else:  # only one of the two ranks opens the connection, so only one order fails
        assert any(re.search('connectFullMesh failed.*Connection refused', job.output) for job in restarts)


@pytest.mark.long
def test_torchrun_restarts_a_crashed_job_and_it_resumes(resumable, sft, tmp_path):
    flags = {**resumable, 'lr': sft['lr'], 'output_dir': tmp_path / 'out'}
    env = {
        'FAULT': 'segfault,4,1',
        'FAULT_DONE': tmp_path / 'done',
        'PET_MAX_RESTARTS': 1,
        'SWIFT_GUARD_RESUME': 'auto',
    }
    nodes = launch(flags, env, nodes=2).wait().succeeded()
    assert 'it was killed by SIGSEGV' in nodes.log(0)
    assert f'Resuming from {tmp_path}/out/checkpoint-2' in nodes.log(0)
    resumed = [row['loss'] for row in logged_steps(tmp_path / 'out')[-3:]]
    assert resumed == pytest.approx(reference_history(sft)['loss'][2:], rel=1e-4)
    assert not processes_with('JOB', tmp_path / 'out')
