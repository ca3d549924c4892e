"""Decide which processes may outlive the job, and describe them for the log.

A leftover is a process that the job has started and not ended, such as an upload or an experiment tracker's daemon.
"""

import contextlib

import psutil

from swift_guard import settings
from swift_guard.cluster.children import PROCESS_NAME, write_log
from swift_guard.log import printable

_MAX_LISTED_PROCESSES = 20
_MAX_COMMAND_WORDS = 2  # the later arguments may hold secrets
_MAX_COMMAND_CHARACTERS = 200


def is_helper(process: psutil.Process) -> bool:
    """Return whether this is one of swift-guard's own helper processes, such as a watchdog."""
    try:
        return process.name() == PROCESS_NAME
    except psutil.Error:
        return False


def may_outlive_job(process: psutil.Process, *, job_succeeded: bool) -> bool:
    """Return whether SWIFT_GUARD_LEFTOVERS lets this process keep running.

    The setting is read from the process's own environment, so that a user can keep one upload and nothing else.
    """
    try:
        policy = process.environ().get(settings.LEFTOVERS.name, '').strip().lower()
    except (psutil.Error, OSError):
        return False
    if policy == 'keep':
        return True
    return job_succeeded and policy != 'end'


def describe(processes: list[psutil.Process]) -> str:
    """Return a list such as `python upload.py (process 4711)`. Helpers and processes that have ended are left out."""
    descriptions = []
    for process in processes:
        if is_helper(process):
            continue
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words:
                command = ' '.join(words[:_MAX_COMMAND_WORDS])[:_MAX_COMMAND_CHARACTERS]
                descriptions.append(f'{printable(command)} (process {process.pid})')

    text = ', '.join(descriptions[:_MAX_LISTED_PROCESSES])
    if len(descriptions) > _MAX_LISTED_PROCESSES:
        text += f' and {len(descriptions) - _MAX_LISTED_PROCESSES} more'
    return text


def warn_before_ending(processes: list[psutil.Process]) -> None:
    """Log which processes are about to be ended, and how a user can prevent that."""
    description = describe(processes)
    if description:
        write_log(
            'WARNING',
            f'Ending {description}. To let a process outlive the job, start it with {settings.LEFTOVERS.name}=keep.',
        )
