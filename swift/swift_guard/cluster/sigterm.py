"""Whether this rank has been told to stop, and how it exits when it has saved its work.

The `preemption` patch catches the signal. Long work in other features asks `received`, and ends early.
"""

import signal
from collections.abc import Callable
from typing import NoReturn

from swift_guard.cluster import mailbox
from swift_guard.device import local_rank
from swift_guard.log import logger

received = False
# The watchdog adds a function here, so that it does not report the exit as a failure.
before_exit: list[Callable[[], None]] = []


def exit_stopped(what_was_kept: str) -> NoReturn:
    """End this rank after a SIGTERM. `what_was_kept` completes the logged sentence "Stopped by SIGTERM ..."."""
    for function in before_exit:
        function()
    if local_rank() == 0:
        logger.warning(f'Stopped by SIGTERM {what_was_kept}.')
    # torchrun takes any code but 0 for a crash. Our launcher reads the note, and then exits with the true code.
    launcher_was_told = mailbox.leave(mailbox.STOPPED)
    raise SystemExit(0 if launcher_was_told else 128 + signal.SIGTERM)
