"""A real Slurm of two nodes, in a network namespace that has only loopback. It needs root."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.harness.mounts import HOW_TO_GET_ROOT, can_unshare
from tests.harness.waiting import wait_until

NODES = {'node0': '127.0.0.1', 'node1': '127.0.0.2'}
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=120
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node0 NodeHostname=node0 NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=node1 NodeHostname=node1 NodeAddr=127.0.0.2 Port=17002 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_ENTER = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname node0 && mount --bind "$0" /etc/hosts &&
echo ready && exec cat
"""


class Slurm:
    """Runs commands inside the cluster's namespaces."""

    def __init__(self, folder, pid):
        self._prefix = ['nsenter', '--target', str(pid), '--net', '--mount', '--uts', f'--wd={folder}']
        self._env = {**os.environ, 'SLURM_CONF': str(folder / 'slurm.conf')}

    def start(self, *command):
        """Start a daemon, and return its process."""
        return subprocess.Popen([*self._prefix, *command], env=self._env, stderr=subprocess.DEVNULL)

    def run(self, *command, env=None):
        """Run a command, and return its output."""
        variables = {**self._env, **{name: str(value) for name, value in (env or {}).items()}}
        return subprocess.check_output([*self._prefix, *map(str, command)], env=variables, text=True).strip()

    def job(self, number):
        """Return the fields that `scontrol show job` prints."""
        return dict(word.split('=', 1) for word in self.run('scontrol', 'show', 'job', number).split() if '=' in word)


def _skip_unless_slurm_can_run():
    for program in ('slurmctld', 'slurmd', 'sbatch', 'ip', 'nsenter'):
        if not shutil.which(program):
            pytest.skip(f'This test needs `{program}`. On Debian, run: apt install slurmctld slurmd iproute2')
    if not can_unshare('--net', '--mount', '--uts'):
        pytest.skip(f'This test starts Slurm in a network namespace. {HOW_TO_GET_ROOT}')


@contextlib.contextmanager
def running(folder):
    """Run a cluster for the duration of the block, and yield its `Slurm`. Skip the test if Slurm cannot run here."""
    _skip_unless_slurm_can_run()
    (folder / 'slurm.conf').write_text(_CONFIGURATION.format(folder))
    (folder / 'hosts').write_text('127.0.0.1 localhost\n' + ''.join(f'{ip} {name}\n' for name, ip in NODES.items()))
    command = ['unshare', '--net', '--mount', '--uts', 'sh', '-c', _ENTER, folder / 'hosts']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        assert namespace.stdout.readline() == b'ready\n'
        slurm = Slurm(folder, namespace.pid)
        daemons = [slurm.start('slurmctld', '-D'), *(slurm.start('slurmd', '-D', '-N', name) for name in NODES)]
        try:
            wait_until(lambda: slurm.run('sinfo', '--noheader', '--format', '%D %T') == '2 idle', 60)
            yield slurm
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()
