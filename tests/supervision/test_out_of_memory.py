"""The diagnosis says when the kernel's out-of-memory killer has ended a rank."""

import os
from functools import partial
from pathlib import Path

import pytest

from swift_guard.run import report
from tests.harness import faults
from tests.harness.training import train

# cgroup v2 and v1: where groups are made, and the file that limits one.
HIERARCHIES = {'/sys/fs/cgroup': 'memory.max', '/sys/fs/cgroup/memory': 'memory.limit_in_bytes'}


@pytest.fixture
def small_cgroup():
    """Yield a new cgroup whose memory is limited to 64 MiB."""
    for root, limit in HIERARCHIES.items():
        if Path(root, 'cgroup.procs').is_file() and os.access(root, os.W_OK):
            group = Path(root, f'swift-guard-test-{os.getpid()}')
            group.mkdir()
            try:
                if (group / limit).is_file():
                    (group / limit).write_text(str(64 << 20))
                    yield group
                    return
            finally:
                group.rmdir()
    pytest.skip('This test creates a memory cgroup. Run it as root, and in a container add --privileged.')


def use_up_memory(group):
    (group / 'cgroup.procs').write_text(str(os.getpid()))
    return b'x' * (1 << 30)


def test_the_kernels_kill_is_named(sft, tmp_path, small_cgroup):
    run = train(sft, tmp_path, faults.in_step(3, partial(use_up_memory, small_cgroup), rank=1), nodes=2)
    assert run.job.exit_codes[1] == -9
    failure = report.newest(tmp_path)
    assert failure['cause']['rank'] == 1
    assert 'killed by SIGKILL because the host ran out of memory' in failure['verdict']
