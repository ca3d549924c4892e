"""Start a user's command once for each "node", on loopback, through upstream's launcher and torchrun."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.harness import ROOT
from tests.harness.ranks import CPU_ENV, free_port
from tests.harness.training import argv

BIN = Path(sys.executable).parent


class Nodes:
    """A running command, started once per node. `node_env` maps the number of a node to its own variables."""

    def __init__(self, command, *, ranks=1, nodes=1, env=None, node_env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory(prefix='nodes-')
        shared = {
            'PATH': f'{BIN}{os.pathsep}{os.environ["PATH"]}',
            'MASTER_ADDR': '127.0.0.1',
            'MASTER_PORT': free_port(),
            'NNODES': nodes,
            'NPROC_PER_NODE': ranks,
            **(CPU_ENV if env is None else env),
        }
        self.launchers = []
        for node in range(nodes):
            variables = {**os.environ, **shared, 'NODE_RANK': node, **(node_env or {}).get(node, {})}
            with open(f'{self._folder.name}/{node}.log', 'w') as log:
                launcher = subprocess.Popen(
                    [str(word) for word in command],
                    env={name: str(value) for name, value in variables.items()},
                    cwd=cwd or self._folder.name,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.launchers.append(launcher)

    def wait(self, timeout=400):
        """Wait for every launcher, and set `exit_codes`. One that outlasts the timeout is stopped, and has None."""
        deadline = time.monotonic() + timeout
        try:
            for launcher in self.launchers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(max(0, deadline - time.monotonic()))
            self.exit_codes = [launcher.poll() for launcher in self.launchers]
        finally:
            self.stop()
        return self

    def stop(self):
        """Interrupt the launchers that are still running, and wait for them."""
        for launcher in self.launchers:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGINT)  # reaches torchrun, which ends its ranks
                launcher.wait()

    def log(self, node):
        """Return what one node's processes have printed so far."""
        return Path(f'{self._folder.name}/{node}.log').read_text(errors='replace')

    @property
    def output(self):
        """What all nodes have printed so far."""
        return ''.join(self.log(node) for node in range(len(self.launchers)))

    def succeeded(self):
        """Assert that every launcher exited with 0, and return this object. Call `wait` first."""
        assert set(self.exit_codes) == {0}, '\n'.join(self.log(node)[-8000:] for node in range(len(self.launchers)))
        return self


def run_python(code, *, python=sys.executable, flags=(), env=None, cwd=None):
    """Run code in a fresh interpreter, and return the finished process. Use this to test start-up and imports."""
    return subprocess.run(
        [str(python), *flags, '-c', code],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def processes_with(variable, value):
    """Return the processes that have this environment variable, which finds all that a command has started."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(variable) == str(value):
                processes.append(process)
    return processes


def launch(flags, env, command='sft', **options):
    """Start `megatron` with the fault plugin. `processes_with("JOB", output_dir)` finds its processes."""
    words = ['megatron', command, *argv({**flags, 'external_plugins': ROOT / 'tests/harness/fault_plugin.py'})]
    return Nodes(words, env={**CPU_ENV, 'JOB': flags['output_dir'], **env}, **options)
