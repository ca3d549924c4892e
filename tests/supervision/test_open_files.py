"""A job that unpatched ms-swift can run under a limit on open files runs with swift-guard too."""

import json
import os
import resource
import time

import pytest

from swift_guard.cluster import connections, mailbox
from tests.harness import long
from tests.harness.launching import launch_source
from tests.harness.ranks import Job, free_port
from tests.harness.training import train
from tests.harness.waiting import wait_until

REPORTS_THE_LIMITS = """
import json, os, pathlib, time
from swift_guard.cluster import connections, mailbox
while not mailbox.read(mailbox.STORE_FILE_LIMIT):
    time.sleep(0.1)
limits = {'own': connections.soft_limit(), 'watchdog': connections.have_room_for(connections.WATCHDOG)}
pathlib.Path(os.environ['RANK']).write_text(json.dumps(limits))
"""
LOWERS_THE_LIMITS = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 41 if os.environ['NODE_RANK'] == '0' else 512))
"""


def test_soft_limits_are_raised_and_every_node_goes_by_the_limit_of_node_0(tmp_path):
    job = launch_source(REPORTS_THE_LIMITS, tmp_path, before=LOWERS_THE_LIMITS, nodes=2).wait(120).succeeded()
    assert json.loads((tmp_path / '0').read_text()) == {'own': 41, 'watchdog': False}
    assert json.loads((tmp_path / '1').read_text()) == {'own': 512, 'watchdog': False}
    assert 'Raise `ulimit -n` on node 0 to 44 or more.' in job.log(0)


def host_the_store(port, room, ready):
    """Host the store as a launcher does, in a process that can accept only `room` connections."""
    import torch.distributed as dist

    store = dist.TCPStore('127.0.0.1', port, is_master=True, wait_for_workers=False)
    in_use = set(map(int, os.listdir('/proc/self/fd')))
    limit = max(in_use) + 1
    # Fill the gaps below the limit, so that only the room above it is free.
    filler = os.open(os.devnull, os.O_RDONLY)
    while filler < limit:
        filler = os.open(os.devnull, os.O_RDONLY)
    os.close(filler)
    ready.touch()
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit + room, limit + room))
    while store:
        time.sleep(1)


@pytest.mark.parametrize(
    'use, warnings',
    [
        (connections.LAUNCHERS, 3),
        long(connections.HEARTBEAT, 2),
        long(connections.WATCHDOG, 1),
        long(connections.SLOW_RANKS, 0),
    ],
    ids=['1-per-rank', '2-per-rank', '3-per-rank', '4-per-rank'],
)
def test_a_job_trains_with_the_connections_that_fit(sft, tmp_path, monkeypatch, use, warnings):
    port = free_port()
    host = Job(host_the_store, port, 2 * use.connections, tmp_path / 'ready')
    monkeypatch.setenv(mailbox.VARIABLE, str(tmp_path))
    mailbox.leave(mailbox.STORE_FILE_LIMIT, str(connections.limit_needed(use, ranks=2, nodes=2)))
    env = {'MASTER_PORT': port, 'TORCHELASTIC_USE_AGENT_STORE': 'True', mailbox.VARIABLE: tmp_path}
    try:
        wait_until((tmp_path / 'ready').exists)
        run = train(
            {**sft, 'train_iters': 10, 'save_safetensors': False}, tmp_path / 'out', nodes=2, env=env, timeout=90
        )
    finally:
        host.kill()
    assert len(run.losses) == 10
    assert run.job.output.count('Raise `ulimit -n` on node 0') == warnings
