"""Connect the `verify` processes of all nodes, and let each of them start the ranks of its own node.

The processes find each other at MASTER_ADDR and MASTER_PORT, as torchrun would. Start reading at `joined`.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from swift_guard import SwiftGuardError, settings
from swift_guard.cluster import barrier, identity
from swift_guard.cluster.heartbeat import FAILURE_KEY
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import spans
from swift_guard.preflight import processes
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal.ranks import LocalRanks, RankFunction, free_port, run_as_rank
from swift_guard.preflight.sandbox import Sandbox, is_launch_variable
from swift_guard.upstream import Json, T, dist

_LOOPBACK = '127.0.0.1'
_DEFAULT_MASTER_PORT = 29500  # torchrun's default
# An error reaches the other nodes only as text. This prefix tells them that it was a NotChecked.
_NOT_CHECKED_PREFIX = 'not checked: '


@contextlib.contextmanager
def joined(job: Job, sandbox: Sandbox, plugin_flags: Json) -> Iterator['Cluster']:
    """Wait for all nodes, and yield the cluster. If a node fails or dies in the block, every node raises its error."""
    environment = sandbox.environment
    node = _read_number(environment, 'NODE_RANK', default=0, limit=job.nodes)
    os.environ['GROUP_RANK'] = str(node)  # messages take the node's number from this variable
    if job.nodes > 1:
        address = environment.get('MASTER_ADDR', _LOOPBACK)
        port = _read_number(environment, 'MASTER_PORT', default=_DEFAULT_MASTER_PORT, limit=1 << 16)
    else:
        address = _LOOPBACK
        port = 0  # any free port
    store = _connect(job, node, address, port)

    try:
        with barrier.watched(barrier.Barrier(store, node, job.nodes)) as node_barrier:
            try:
                node_barrier.wait_for_all()
                yield Cluster(sandbox, node_barrier, address, plugin_flags)
            except NotChecked as error:
                raise SwiftGuardError(f'{_NOT_CHECKED_PREFIX}{error}') from None
            node_barrier.wait_for_all()
    except SwiftGuardError as error:
        # The barrier describes its members as ranks, but here each member is a node.
        message = str(error).replace('rank 0 on node', 'node')
        if message.startswith(_NOT_CHECKED_PREFIX):
            raise NotChecked(message.removeprefix(_NOT_CHECKED_PREFIX)) from None
        raise SwiftGuardError(message) from None

    store.add('left', 1)
    if node == 0:  # node 0 hosts the store, so it leaves last
        wait_until(lambda: store.add('left', 0) >= job.nodes, barrier.EXIT_DELAY_SECONDS)


def _read_number(environment: dict[str, str], name: str, *, default: int, limit: int) -> int:
    """Read a variable that must be an integer from 0 up to, but not including, `limit`."""
    text = environment.get(name, str(default)).strip()
    if not (text.isdecimal() and len(text) < 9 and int(text) < limit):
        raise SwiftGuardError(f'{name}={text[:40]!r} is not valid. Set it to a number from 0 to {limit - 1}.')
    return int(text)


def _connect(job: Job, node: int, address: str, port: int) -> Store:
    """Connect to the store that node 0 hosts, and wait for the other nodes.

    If a node does not arrive in time, the failure is written to the store, and the first barrier raises it.
    """
    timeout_seconds = settings.VERIFY_TIMEOUT.get()
    endpoint = f'MASTER_ADDR {address[:200]}, port {port}'
    try:
        tcp_store = dist.TCPStore(
            address, port, is_master=node == 0, timeout=timedelta(seconds=timeout_seconds), wait_for_workers=False
        )
        store = Store(tcp_store, 'verify/')
        if store.add(f'node/{node}', 1) > 1:
            raise SwiftGuardError(f'Two nodes have NODE_RANK={node}. Give each node a different NODE_RANK.')
        store.add('nodes', 1)

        if not wait_until(lambda: store.add('nodes', 0) >= job.nodes or store.has(FAILURE_KEY), timeout_seconds):
            missing_nodes = spans(other for other in range(job.nodes) if not store.has(f'node/{other}'))
            store.set_once(
                FAILURE_KEY,
                f'Not every node connected to {endpoint} within {timeout_seconds:g} s. '
                f'Missing NODE_RANK: {missing_nodes}. Run the same command on every node.',
            )
    except (dist.DistError, TimeoutError) as error:
        reason = str(error).splitlines()[0][:200]
        if node == 0:
            problem = f'cannot listen at {endpoint} ({reason}). Choose a MASTER_PORT that is free.'
        else:
            problem = f'cannot reach node 0 at {endpoint} ({reason}). Check the address, and that node 0 has started.'
        raise SwiftGuardError(f'{identity.node_name()} {problem}') from None
    return store


class Cluster(LocalRanks):
    """Runs a job's ranks on the job's own nodes and devices. All nodes must call the same methods in the same order."""

    def __init__(self, sandbox: Sandbox, node_barrier: barrier.Barrier, address: str, plugin_flags: Json) -> None:
        super().__init__(sandbox)
        self.extra_variables: dict[str, str] = {}  # added to the environment of every rank
        self.disabled_patches: tuple[str, ...] = ()  # turned off on every rank
        self._barrier = node_barrier
        self._address = address
        self._plugin_flags = plugin_flags
        self._broadcast_numbers = itertools.count()
        with sandbox.job_environment():
            self.on_cpu = settings.on_cpu()
            self._timeout_seconds = settings.VERIFY_TIMEOUT.get()

    def run(self, job: Job, function: RankFunction[T]) -> list[T]:
        """Run `function` on every rank of the job, and return the results of this node's ranks."""
        first_rank = self._barrier.rank * job.ranks_per_node
        node_ranks = range(first_rank, first_rank + job.ranks_per_node)
        port = self.from_node_0(free_port)
        return self._run_ranks(job, function, node_ranks, self._address, port)

    def run_on_each_node(self, job: Job, function: RankFunction[T]) -> T:
        """Run a job of one rank separately on each node, and return this node's result."""
        return self._run_ranks(job, function, range(1), _LOOPBACK, free_port())[0]

    def decide(self, value: object, combine: Callable[[list[Any]], T]) -> T:
        return self._barrier.decide(value, combine)

    def from_node_0(self, compute: Callable[[], T]) -> T:
        key = f'made{next(self._broadcast_numbers)}'
        store = self._barrier.store
        if self._barrier.rank == 0:
            store.put_bytes(key, json.dumps(compute()).encode())
        self._barrier.wait_for(key)
        return json.loads(store.get_bytes(key))

    def _run_ranks(self, job: Job, function: RankFunction[T], ranks: range, address: str, port: int) -> list[T]:
        """Start these ranks on this node, and return their results. If one fails, every node raises its error."""
        user_variables = {
            name: value for name, value in self.sandbox.environment.items() if not is_launch_variable(name)
        }
        shared_variables = {
            'OMP_NUM_THREADS': '1',  # torchrun sets this default too
            **user_variables,
            **self.extra_variables,
            settings.MODE.name: 'train',
            'MASTER_ADDR': address,
            'MASTER_PORT': str(port),
        }

        if self.on_cpu:
            # A fork already has all that this process has imported, including the plugins.
            start_method = 'fork'
        else:
            # A fork cannot use an accelerator. A new interpreter can, but it must load the plugins again.
            start_method = 'spawn'
            job = job.changed(**self._plugin_flags)

        def tell_other_nodes(failure: processes.Failure) -> None:
            node = identity.node_name()
            if failure.rank_index is None:  # the time limit has passed
                advice = f'To allow more time, raise {settings.VERIFY_TIMEOUT.name}.'
                message = f'Ranks {spans(ranks)} on {node} failed: {failure.message} {advice}'
            else:
                message = f'Rank {ranks[failure.rank_index]} on {node} failed: {failure.message}'
            self._barrier.store.set_once(FAILURE_KEY, message)

        outcomes = processes.run(
            [partial(run_as_rank, job, function, self.disabled_patches)] * len(ranks),
            self.sandbox.log,
            as_ranks=True,
            timeout_seconds=self._timeout_seconds,
            environments=[{**shared_variables, **job.rank_variables(rank)} for rank in ranks],
            start_method=start_method,
            on_failure=tell_other_nodes,
        )
        if processes.first_failure(outcomes):
            # Nobody sets this key. The wait ends by raising the first failure in the store, from whichever node it is.
            self._barrier.wait_for('the first failure, which ends this wait')
        return outcomes
