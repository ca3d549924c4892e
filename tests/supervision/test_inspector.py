"""The watchdog names the signal that ended its rank, even if torchrun has collected the exit status first."""

import os
import signal

import pytest

from swift_guard.cluster import mailbox
from swift_guard.supervision.inspector import RankInspector
from swift_guard.supervision.shared_state import SharedState
from swift_guard.supervision.stack_dumps import StackDumps
from tests.harness.ranks import in_process
from tests.harness.waiting import wait_until


def inspect_after_the_launcher(launcher_signal, rank_signal):
    """Let a rank die and wait for it, as torchrun does. Only then let its watchdog look, and return what that says."""
    if launcher_signal:
        mailbox.leave(mailbox.LAUNCHER_SIGNAL, launcher_signal)
    rank_pid = os.fork()
    if rank_pid == 0:
        inspector = RankInspector(SharedState.allocate(), StackDumps())
        if os.fork() == 0:
            try:
                wait_until(lambda: mailbox.read('collected') is not None, 30)
                status = inspector.status(idle=False, ending=True)
                mailbox.leave('seen', f'{status.signal},{status.launcher_signal}')
            finally:
                os._exit(0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.raise_signal(rank_signal)
    os.waitpid(rank_pid, 0)
    mailbox.leave('collected')
    wait_until(lambda: mailbox.read('seen'), 30)
    return mailbox.read('seen').split(',')


@pytest.mark.parametrize(
    'launcher_signal, rank_signal, expected',
    [
        ('SIGHUP', signal.SIGHUP, ['SIGHUP', 'SIGHUP']),
        ('', signal.SIGKILL, ['SIGKILL', '']),
        ('SIGTERM', signal.SIGKILL, ['SIGKILL', '']),  # The grace period has run out.
    ],
)
def test_a_lost_exit_status_is_inferred_from_the_launchers_note(tmp_path, launcher_signal, rank_signal, expected):
    seen = in_process(inspect_after_the_launcher, launcher_signal, rank_signal, env={mailbox.VARIABLE: tmp_path})
    assert seen == expected
