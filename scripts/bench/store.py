"""Measure the load that 1,024 watchdogs put on the rendezvous store.

Each watchdog is simulated by a thread with a real connection of its own. The threads are spread over many processes.
In a single process, they would spend most of their time waiting for Python's global lock.
"""

import itertools
import multiprocessing
import os
import random
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import TCPStore

from swift_guard.cluster.link import Link
from swift_guard.supervision import root_cause
from swift_guard.supervision.diagnosis import Diagnosis
from swift_guard.supervision.inspector import RUNNING, RankStatus
from swift_guard.supervision.watchdog import check_in, tick_seconds
from swift_guard.upstream import T

RANKS = 1024
RANKS_PER_NODE = 8
PROCESSES = 32
HUNG_RANK = 5
HEALTHY_SECONDS = 20
REQUESTS_PER_TICK = 2
TICK_SECONDS = tick_seconds(RANKS)
STACK = [(f'/site-packages/megatron/core/module_{depth}.py', depth, 'forward') for depth in range(60)]


def serve(port_queue: Any) -> None:
    store = TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False)
    port_queue.put(store.port)
    time.sleep(3600)


def start_store() -> psutil.Process:
    """Start the store in a process of its own, and set the variables through which the ranks find it."""
    port_queue: Any = multiprocessing.SimpleQueue()
    server = multiprocessing.get_context('fork').Process(target=serve, args=(port_queue,), daemon=True)
    server.start()
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port_queue.get()), WORLD_SIZE=str(RANKS))
    return psutil.Process(server.pid)


def cpu_seconds_of(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def act_as_healthy_watchdog(rank: int, link: Link) -> list[float]:
    """Contact the store once per tick, and return how long each tick waited for it."""
    waits = []
    end = time.monotonic() + HEALTHY_SECONDS
    time.sleep(random.uniform(0, TICK_SECONDS))  # so that the ranks do not all tick at the same moment
    while time.monotonic() < end:
        start = time.monotonic()
        link.call(lambda store: check_in(store, True, 'alarm'))
        waits.append(time.monotonic() - start)
        time.sleep(TICK_SECONDS)
    return waits


def answer_alarm(rank: int, link: Link) -> str:
    """Take part in diagnosing a hang. The first rank of each node fetches the diagnosis and returns it."""
    diagnosis = Diagnosis(link, 'alarm', RANKS, TICK_SECONDS / 4, patience=30)
    node, local_rank = divmod(rank, RANKS_PER_NODE)
    collective = '' if rank == HUNG_RANK else 'all_reduce'  # all other ranks wait for the hung rank
    diagnosis.submit(RankStatus(rank, f'node {node}', RUNNING, 'training', 9, collective=collective, stack=STACK))
    if rank == 0:
        diagnosis.write_report({'kind': root_cause.HANG, 'seconds': 3600, 'rank': 0})
    diagnosis.summary()
    if local_rank != 0:
        return ''
    return diagnosis.report()['verdict']


@cache
def links_of(process: int) -> dict[int, Link]:
    """Connect the watchdogs that this process simulates, and return their links by rank."""
    links = {rank: Link('bench/') for rank in range(process, RANKS, PROCESSES)}
    for link in links.values():
        link.call(lambda store: store.has('connected'))
    return links


def run_in_threads(work: Callable[[int, Link], T], process: int) -> list[T]:
    links = links_of(process)
    with ThreadPoolExecutor(len(links)) as pool:
        return list(pool.map(work, links, links.values()))


def run_on_all_ranks(processes: list[ProcessPoolExecutor], work: Callable[[int, Link], T]) -> list[T]:
    """Run `work(rank, link)` for all ranks at once. The first result is rank 0's."""
    futures = [process.submit(run_in_threads, work, index) for index, process in enumerate(processes)]
    return list(itertools.chain.from_iterable(future.result() for future in futures))


def only_connect(rank: int, link: Link) -> None:
    """Do nothing with the link. Running this first keeps the time for connecting out of the measurements."""


def run(folder: Path) -> None:
    """Print the store's load during a healthy job, and the time that diagnosing a hang takes."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * RANKS, hard_limit))
    # torch asks DNS for a host name at each connection, even on loopback. A DNS server may throttle that many queries.
    # This setting sends no query. torch then warns once per process that it cannot retrieve the name.
    os.environ['RES_OPTIONS'] = 'attempts:0'
    server = start_store()

    with ExitStack() as stack:
        fork = multiprocessing.get_context('fork')
        processes = [stack.enter_context(ProcessPoolExecutor(1, fork)) for _ in range(PROCESSES)]
        run_on_all_ranks(processes, only_connect)

        cpu_before = cpu_seconds_of(server)
        waits = list(itertools.chain.from_iterable(run_on_all_ranks(processes, act_as_healthy_watchdog)))
        load = (cpu_seconds_of(server) - cpu_before) / HEALTHY_SECONDS
        request_rate = REQUESTS_PER_TICK * len(waits) / HEALTHY_SECONDS
        print(f'{RANKS} ranks: {request_rate:.0f} requests per second use {load:.1%} of one core')
        print(f'A tick waits {1e3 * statistics.median(waits):.2f} ms (median)')

        start = time.monotonic()
        diagnoses = run_on_all_ranks(processes, answer_alarm)
        print(f'Every node has the diagnosis after {time.monotonic() - start:.1f} s: {diagnoses[0]}')
