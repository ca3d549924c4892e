"""One `verify` on each node. They meet where torchrun would, and each starts its own node's ranks."""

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
from swift_guard.cluster.heartbeat import FAILURE
from swift_guard.cluster.store import Store
from swift_guard.cluster.waiting import wait_until
from swift_guard.log import spans
from swift_guard.preflight import forks
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job
from swift_guard.preflight.rehearsal.ranks import Ranks, Work, as_a_rank, free_port
from swift_guard.preflight.sandbox import Sandbox, ties_to_a_run
from swift_guard.upstream import Json, T, dist

_LOOPBACK, _USUAL_PORT = '127.0.0.1', 29500
_NOT_CHECKED = 'not checked: '  # only text passes between the nodes


class Cluster(Ranks):
    def __init__(self, sandbox: Sandbox, meeting: barrier.Meeting, address: str, plugins: Json) -> None:
        super().__init__(sandbox)
        self.variables: dict[str, str] = {}
        self.patches_off: tuple[str, ...] = ()
        self._meeting, self._address, self._plugins, self._turns = meeting, address, plugins, itertools.count()
        with sandbox.own_variables():
            self.on_cpu, self._seconds = settings.on_cpu(), settings.VERIFY_TIMEOUT.get()

    def run(self, job: Job, work: Work[T]) -> list[T]:
        first = self._meeting.rank * job.ranks_per_node
        return self._start(
            job, work, range(first, first + job.ranks_per_node), self._address, self.of_node_0(free_port)
        )

    def run_on_each_node(self, job: Job, work: Work[T]) -> T:
        """A job of one rank."""
        return self._start(job, work, range(1), _LOOPBACK, free_port())[0]

    def _start(self, job: Job, work: Work[T], ranks: range, address: str, port: int) -> list[T]:
        own = {name: value for name, value in self.sandbox.environment.items() if not ties_to_a_run(name)}
        shared = {'OMP_NUM_THREADS': '1', **own, **self.variables, settings.MODE.name: 'train'}  # the first as torchrun
        shared.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        # On a CPU this process has imported what a rank would, and read the plugins.
        loaded = job if self.on_cpu else job.changed(**self._plugins)

        def tell_the_others(failure: forks.Failure) -> None:
            who = f'Ranks {spans(ranks)}' if failure.index is None else f'Rank {ranks[failure.index]}'
            self._meeting.store.set_once(FAILURE, f'{who} on {identity.node_name()} failed: {failure.message}')

        outcomes = forks.run(
            [partial(as_a_rank, loaded, work, self.patches_off)] * len(ranks),
            self.sandbox.log,
            as_ranks=True,
            seconds=self._seconds,
            environments=[{**shared, **job.rank_variables(rank)} for rank in ranks],
            fresh=not self.on_cpu,
            on_failure=tell_the_others,
        )
        if forks.first_failure(outcomes):
            self._meeting.wait_for('the first failure, which ends this wait')
        return outcomes

    def decide(self, value: object, judge: Callable[[list[Any]], T]) -> T:
        return self._meeting.decide(value, judge)

    def of_node_0(self, make: Callable[[], T]) -> T:
        key, store = f'made{next(self._turns)}', self._meeting.store
        if self._meeting.rank == 0:
            store.put_bytes(key, json.dumps(make()).encode())
        self._meeting.wait_for(key)
        return json.loads(store.get_bytes(key))


def _number(environment: dict[str, str], name: str, default: int, limit: int) -> int:
    text = environment.get(name, str(default)).strip()
    if not (text.isdecimal() and len(text) < 9 and int(text) < limit):
        raise SwiftGuardError(f'{name}={text[:40]!r} is not a number from 0 to {limit - 1}.')
    return int(text)


def _join(job: Job, node: int, address: str, port: int) -> Store:
    seconds = settings.VERIFY_TIMEOUT.get()
    where = f'MASTER_ADDR {address[:200]}, port {port}'
    try:
        raw = dist.TCPStore(
            address, port, is_master=node == 0, timeout=timedelta(seconds=seconds), wait_for_workers=False
        )
        store = Store(raw, 'verify/')
        if store.add(f'node/{node}', 1) > 1:
            raise SwiftGuardError(f'Two nodes have NODE_RANK={node}. Give each its own.')
        store.add('nodes', 1)
        if not wait_until(lambda: store.add('nodes', 0) >= job.nodes or store.has(FAILURE), seconds):
            missing = spans(each for each in range(job.nodes) if not store.has(f'node/{each}'))
            store.set_once(FAILURE, f'Nodes {missing} did not reach {where} in {seconds:g} s. Run this on every node.')
    except (dist.DistError, TimeoutError) as error:
        problem = 'cannot listen at' if node == 0 else 'cannot reach node 0 at'
        raise SwiftGuardError(f'{identity.node_name()} {problem} {where}: {str(error).splitlines()[0][:200]}') from None
    return store


@contextlib.contextmanager
def joined(job: Job, sandbox: Sandbox, plugins: Json) -> Iterator[Cluster]:
    """If a node fails or dies in the block, every node leaves it with that reason."""
    own = sandbox.environment
    node = _number(own, 'NODE_RANK', 0, job.nodes)
    os.environ['GROUP_RANK'] = str(node)
    alone = (_LOOPBACK, 0)
    address, port = (
        (own.get('MASTER_ADDR', _LOOPBACK), _number(own, 'MASTER_PORT', _USUAL_PORT, 1 << 16))
        if job.nodes > 1
        else alone
    )
    store = _join(job, node, address, port)
    try:
        with barrier.watched(barrier.Meeting(store, node, job.nodes)) as meeting:
            try:
                meeting.barrier()
                yield Cluster(sandbox, meeting, address, plugins)
            except NotChecked as error:
                raise SwiftGuardError(f'{_NOT_CHECKED}{error}') from None
            meeting.barrier()
    except SwiftGuardError as error:
        message = str(error).replace('rank 0 on node', 'node')  # these processes are no ranks
        kind = NotChecked if message.startswith(_NOT_CHECKED) else SwiftGuardError
        raise kind(message.removeprefix(_NOT_CHECKED)) from None
    store.add('left', 1)
    if node == 0:  # it keeps the store
        wait_until(lambda: store.add('left', 0) >= job.nodes, barrier.FAREWELL_SECONDS)
