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
        for launcher in self.launchers:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGINT)  # reaches torchrun, which ends its ranks
                launcher.wait()

    def log(self, node):
        return Path(f'{self._folder.name}/{node}.log').read_text(errors='replace')

    @property
    def output(self):
        return ''.join(self.log(node) for node in range(len(self.launchers)))

    def succeeded(self):
        assert set(self.exit_codes) == {0}, '\n'.join(self.log(node)[-8000:] for node in range(len(self.launchers)))
        return self


def run_python(code, *, python=sys.executable, flags=(), env=None, cwd=None):
    """A fresh interpreter, for what happens at start-up and import."""
    return subprocess.run(
        [str(python), *flags, '-c', code],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def processes_with(variable, value):
    """Everything that a command started, found by a variable that it was given."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            found += [process] if process.environ().get(variable) == str(value) else []
    return found


def launch(flags, env, command='sft', **options):
    """`megatron sft` with the fault plugin. Its processes can be found by JOB=output_dir."""
    words = ['megatron', command, *argv({**flags, 'external_plugins': ROOT / 'tests/harness/fault_plugin.py'})]
    return Nodes(words, env={**CPU_ENV, 'JOB': flags['output_dir'], **env}, **options)
