"""Processes that a job has started and not ended: which of them we end, and how we name them."""

import contextlib

import psutil

from swift_guard import settings
from swift_guard.cluster.children import PROCESS_NAME, say
from swift_guard.log import printable

MAX_NAMED = 20


def is_ours(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == PROCESS_NAME
    return False


def may_live_on(process: psutil.Process, job_succeeded: bool) -> bool:
    """By its own environment, so that one upload can be kept and nothing else."""
    with contextlib.suppress(psutil.Error, OSError):
        policy = process.environ().get(settings.LEFTOVERS.name, '').strip().lower()
        return policy == 'keep' or (job_succeeded and policy != 'end')
    return False


def names(processes: list[psutil.Process]) -> str:
    """Without their later arguments, which may hold secrets."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if not is_ours(process) and (words := process.cmdline()):
                found.append(f'{printable(" ".join(words[:2])[:200])} (process {process.pid})')
    return ', '.join(found[:MAX_NAMED]) + (f' and {len(found) - MAX_NAMED} more' if found[MAX_NAMED:] else '')


def announce_the_end_of(processes: list[psutil.Process]) -> None:
    if named := names(processes):
        way_out = f'To let a process outlive the job, start it with {settings.LEFTOVERS.name}=keep.'
        say('WARNING', f'Ending {named}. {way_out}')
