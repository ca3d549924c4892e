"""Measure the load that 1,024 watchdogs put on the rendezvous store.

Each watchdog is simulated by a thread with a real connection of its own.
"""

import itertools
import multiprocessing
import os
import random
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import TCPStore

from swift_guard.cluster.link import Link
from swift_guard.supervision import root_cause
from swift_guard.supervision.diagnosis import Diagnosis
from swift_guard.supervision.inspector import RUNNING, RankStatus
from swift_guard.supervision.watchdog import check_in, tick_seconds

RANKS = 1024
RANKS_PER_NODE = 8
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


def act_as_healthy_watchdog(link: Link) -> list[float]:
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


def run(folder: Path) -> None:
    """Print the store's load during a healthy job, and the time that diagnosing a hang takes."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * RANKS, hard_limit))
    server = start_store()
    links = [Link('bench/') for _ in range(RANKS)]
    for link in links:
        link.call(lambda store: store.has('connected'))  # so that connecting is not part of the measurement

    with ThreadPoolExecutor(RANKS) as pool:
        cpu_before = cpu_seconds_of(server)
        waits = list(itertools.chain.from_iterable(pool.map(act_as_healthy_watchdog, links)))
        load = (cpu_seconds_of(server) - cpu_before) / HEALTHY_SECONDS
        request_rate = REQUESTS_PER_TICK * len(waits) / HEALTHY_SECONDS
        print(f'{RANKS} ranks: {request_rate:.0f} requests per second use {load:.1%} of one core')
        print(f'A tick waits {1e3 * statistics.median(waits):.2f} ms (median)')

        start = time.monotonic()
        diagnoses = list(pool.map(answer_alarm, range(RANKS), links))
        print(f'Every node has the diagnosis after {time.monotonic() - start:.1f} s: {diagnoses[0]}')
