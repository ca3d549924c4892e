"""Run a function on real ranks, forked from a server that has imported the stack once."""

import contextlib
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from functools import cache
from pathlib import Path
from unittest import mock

from tests.harness import ROOT

CPU_ENV = {'SWIFT_GUARD_DEVICE': 'cpu', 'OMP_NUM_THREADS': '1', 'TOKENIZERS_PARALLELISM': 'false'}


def python_path(folders):
    """Return a value for PYTHONPATH: these folders, and then the repository."""
    return os.pathsep.join(str(folder) for folder in (*folders, ROOT))


@cache
def _own_ports():
    """Return this pytest worker's ports, in an endless random order.

    They are below the ports that the kernel gives to outgoing connections, and differ from other workers' ports.
    """
    worker = int(os.environ.get('PYTEST_XDIST_WORKER', 'gw0').removeprefix('gw'))
    ports = list(range(10_000 + worker, 32_000, int(os.environ.get('PYTEST_XDIST_WORKER_COUNT', 1))))
    random.SystemRandom().shuffle(ports)
    return itertools.cycle(ports)


def free_port():
    """Return a free port. A port is not returned again soon, because its job may not have bound it yet."""
    for port in _own_ports():
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(('', port))  # as torch's store does
            return port


@cache
def _server(import_path, preloaded):
    """Return the fork server for this import path, and start it on the first call."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(['tests.harness.preload'] * preloaded)
    with mock.patch.dict(os.environ, CPU_ENV, PYTHONPATH=python_path(import_path)):
        server.ensure_running()
    return server


def _fork(import_path, preloaded, *args):
    """Start one rank from the fork server, and return its process."""
    process = multiprocessing.get_context('forkserver').Process(target=_rank_main, args=args)
    connect = _server(import_path, preloaded).connect_to_new_process
    # A child takes over its parent's sys.path.
    with (
        mock.patch('multiprocessing.forkserver.connect_to_new_process', connect),
        mock.patch('sys.path', [*map(str, import_path), *sys.path]),
    ):
        process.start()
    return process


def _rank_main(function, args, env, stem):
    """Run the function in a rank. Write the output to STEM.log, and the result or the traceback to STEM.pickle."""
    os.setsid()
    os.environ.update(env)
    log = os.open(f'{stem}.log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method('fork', force=True)
    if env.get('LOCAL_RANK', '0') != '0':
        logging.getLogger('swift').setLevel(logging.ERROR)  # as upstream sets it at import
    try:
        outcome = function(*args), None
    except BaseException:
        outcome = None, traceback.format_exc()
        print(outcome[1], flush=True)
    Path(f'{stem}.pickle').write_bytes(pickle.dumps(outcome))
    raise SystemExit(1 if outcome[1] else 0)


class Job:
    """`nodes` x `ranks` running processes, each of which calls `function(*args)` with torchrun's variables set.

    Unlike torchrun, a job does not end the other ranks when one fails. `node_env` maps the number of a node to its own
    variables. After `wait`, the lists `exit_codes`, `results` and `errors` have one entry per rank.
    """

    def __init__(self, function, *args, ranks=1, nodes=1, env=None, node_env=None, import_path=()):
        """Start the ranks. Each distinct `import_path` costs one more import of the stack."""
        self._folder = tempfile.TemporaryDirectory(prefix='ranks-')
        self._stems = [f'{self._folder.name}/{rank}' for rank in range(nodes * ranks)]
        port = free_port()
        self.processes = []
        for rank, stem in enumerate(self._stems):
            node, local_rank = divmod(rank, ranks)
            variables = {
                'MASTER_ADDR': '127.0.0.1',
                'MASTER_PORT': port,
                'RANK': rank,
                'LOCAL_RANK': local_rank,
                'WORLD_SIZE': nodes * ranks,
                'LOCAL_WORLD_SIZE': ranks,
                'GROUP_RANK': node,
                'NODE_RANK': node,
                'NNODES': nodes,
                **(env or {}),
                **(node_env or {}).get(node, {}),
            }
            variables = {name: str(value) for name, value in variables.items()}
            on_cpu = variables.get('SWIFT_GUARD_DEVICE', 'cpu') == 'cpu'  # CUDA does not survive a fork
            self.processes.append(_fork(tuple(import_path), on_cpu, function, args, variables, stem))

    def wait(self, timeout=240, grace=30):
        """Wait for every rank, but only for `grace` seconds once one has failed. Then kill the ranks that are left."""
        deadline = time.monotonic() + timeout
        try:
            while (alive := [p for p in self.processes if p.is_alive()]) and time.monotonic() < deadline:
                multiprocessing.connection.wait([process.sentinel for process in alive], timeout=1)
                if any(process.exitcode for process in self.processes):
                    deadline = min(deadline, time.monotonic() + grace)
            self.exit_codes = [process.exitcode for process in self.processes]
        finally:
            self.kill()
        files = [Path(f'{stem}.pickle') for stem in self._stems]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else (None, None) for file in files]
        self.results, self.errors = (list(column) for column in zip(*outcomes, strict=True))
        return self

    def kill(self):
        """Kill every rank, together with its process group."""
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()

    def log(self, rank):
        """Return what one rank has printed so far."""
        path = Path(f'{self._stems[rank]}.log')
        return path.read_text(errors='replace') if path.exists() else ''

    @property
    def output(self):
        """What all ranks have printed so far."""
        return ''.join(self.log(rank) for rank in range(len(self.processes)))

    def succeeded(self):
        """Assert that every rank exited with 0, and return this job. Call `wait` first."""
        failures = [
            f'--- rank {rank}, exit code {code} ---\n{self.errors[rank] or self.log(rank)[-3000:]}'
            for rank, code in enumerate(self.exit_codes)
            if code != 0
        ]
        assert not failures, '\n'.join(failures)
        return self


def run_ranks(function, *args, timeout=240, **options):
    """Run a function on forked ranks, wait, and return the finished `Job`."""
    return Job(function, *args, **options).wait(timeout)


def in_process(function, *args, **options):
    """Run a function in one forked process, and return its result."""
    return run_ranks(function, *args, **options).succeeded().results[0]
