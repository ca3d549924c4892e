"""Record whether this rank has received SIGTERM, and end the rank once it has saved its work.

The `preemption` patch catches the signal. Long tasks in other features check `received`, so that they can end early.
"""

import signal
from collections.abc import Callable
from typing import NoReturn

from swift_guard.cluster import mailbox
from swift_guard.device import local_rank
from swift_guard.log import logger

received = False
# Functions that `exit_stopped` calls first. The watchdog adds one, so that it does not report the exit as a failure.
before_exit: list[Callable[[], None]] = []


def exit_stopped(what_was_kept: str) -> NoReturn:
    """End this rank after a SIGTERM. `what_was_kept` completes the logged sentence "Stopped by SIGTERM ..."."""
    for function in before_exit:
        function()
    if local_rank() == 0:
        logger.warning(f'Stopped by SIGTERM {what_was_kept}.')

    # torchrun treats any exit code but 0 as a crash. Under swift-guard's launcher, the rank therefore exits with 0.
    # The launcher reads the note, and exits with the code for SIGTERM itself.
    launcher_was_told = mailbox.leave(mailbox.STOPPED)
    if launcher_was_told:
        raise SystemExit(0)
    raise SystemExit(128 + signal.SIGTERM)
