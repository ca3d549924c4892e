"""The load that 1,024 watchdogs put on the rendezvous store. Each is a thread with a real connection of its own."""

import multiprocessing
import os
import random
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from torch.distributed import TCPStore

from swift_guard.cluster.link import Link
from swift_guard.supervision import verdict
from swift_guard.supervision.diagnosis import Diagnosis
from swift_guard.supervision.inspector import RUNNING, RankStatus
from swift_guard.supervision.watchdog import check_in, tick_seconds

RANKS, SECONDS = 1024, 20
TICK = tick_seconds(RANKS)
STACK = [(f'/site-packages/megatron/core/module_{depth}.py', depth, 'forward') for depth in range(60)]


def serve(port: Any) -> None:
    store = TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False)
    port.put(store.port)
    time.sleep(3600)


def tick_for_a_while(link: Link) -> list[float]:
    waits, end = [], time.monotonic() + SECONDS
    time.sleep(random.uniform(0, TICK))
    while (start := time.monotonic()) < end:
        link.call(lambda store: check_in(store, True, 'alarm'))
        waits.append(time.monotonic() - start)
        time.sleep(TICK)
    return waits


def answer_an_alarm(rank: int, link: Link) -> str:
    diagnosis = Diagnosis(link, 'alarm', RANKS, TICK / 4, patience=30)
    collective = '' if rank == 5 else 'all_reduce'
    diagnosis.submit(RankStatus(rank, f'node {rank // 8}', RUNNING, 'training', 9, collective=collective, stack=STACK))
    if rank == 0:
        diagnosis.judge({'kind': verdict.HANG, 'seconds': 3600, 'rank': 0})
    diagnosis.summary()
    return '' if rank % 8 else diagnosis.report()['verdict']


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    port: Any = multiprocessing.SimpleQueue()
    (server := multiprocessing.get_context('fork').Process(target=serve, args=(port,), daemon=True)).start()
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port.get()), WORLD_SIZE=str(RANKS))
    links = [Link('bench/') for _ in range(RANKS)]
    for link in links:
        link.call(lambda store: store.has('connected'))
    with ThreadPoolExecutor(RANKS) as pool:
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        waits = [wait for each in pool.map(tick_for_a_while, links) for wait in each]
        load = (sum(psutil.Process(server.pid).cpu_times()[:2]) - before) / SECONDS
        print(f'{RANKS} ranks: {2 * len(waits) / SECONDS:.0f} requests a second use {100 * load:.1f}% of one core')
        print(f'A tick waits {1000 * statistics.median(waits):.2f} ms (median)')
        start = time.monotonic()
        verdicts = list(pool.map(answer_an_alarm, range(RANKS), links))
        print(f'Every node has the verdict after {time.monotonic() - start:.1f} s: {verdicts[0]}')


if __name__ == '__main__':
    main()
