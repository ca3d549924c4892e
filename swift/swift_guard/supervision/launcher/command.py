"""Run the command line that upstream's launcher has built, handle signals, and choose the exit code."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import psutil

from swift_guard import settings
from swift_guard.cluster import connections, mailbox
from swift_guard.cluster.waiting import Deadline
from swift_guard.log import logger
from swift_guard.supervision.launcher.peers import ANNOUNCE_SECONDS, Peers
from swift_guard.supervision.launcher.reaper import ending_previous_attempt, run_with_reaper

SignalHandler = Callable[..., None]
AroundRestart = Callable[[], AbstractContextManager[None]]
# Returns a context in which torchrun uses the given signal handler, and restarts its ranks inside the given context.
# The patch supplies this function, because only a patch file may change upstream.
HookIntoTorchrun = Callable[[SignalHandler, AroundRestart], AbstractContextManager[None]]

_TORCHRUN_OPTIONS = ['-m', 'torch.distributed.run']  # what follows the Python executable in a torchrun command line
_SIGNALS_THAT_TORCHRUN_HANDLES = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# The launcher sends this signal to itself when the grace period is over. Only the main thread can interrupt torchrun.
_GRACE_OVER_SIGNAL = signal.SIGALRM

# Extra time after the grace period, in which the watchdogs report which rank was late.
_REPORT_SECONDS = 15
_POLL_SECONDS = 0.5
_SIGTERM_POLL_SECONDS = 0.05
_THREAD_EXIT_SECONDS = 0.2


def run(command: list[str], hook_into_torchrun: HookIntoTorchrun, *, quiet: bool = False) -> int:
    """Run the job, and return its exit code as a shell would: 128 + N for signal N."""
    torchrun = _Torchrun(hook_into_torchrun)

    def run_job() -> int:
        if command[1:3] == _TORCHRUN_OPTIONS:
            return _choose_exit_code(torchrun.run(command[3:]))
        return _choose_exit_code(_run_single_process(command))

    rank_script = next(word for word in command if word.endswith('.py'))
    return run_with_reaper(run_job, rank_script, quiet=quiet)


def _choose_exit_code(return_code: int) -> int:
    """Return the `megatron` command's exit code. `return_code` is the job's, and is negative for a signal.

    A stop after SIGTERM takes precedence. After a failure, so does the exit code in the watchdogs' diagnosis.
    """
    if mailbox.read(mailbox.STOPPED) is not None:
        return 128 + signal.SIGTERM
    if return_code == 0:
        return 0

    # The first rank to fail on this node may be only a follower. The diagnosis has the real cause's exit code.
    diagnosed_code = mailbox.read(mailbox.EXIT_CODE)
    if diagnosed_code:
        return int(diagnosed_code)
    if return_code < 0:
        signal_number = -return_code
        return 128 + signal_number
    return return_code


@contextlib.contextmanager
def _signal_handlers(handlers: dict[int, Any]) -> Iterator[None]:
    """Install these handlers, by signal number, and restore the previous handlers after the block."""
    previous_handlers = {}
    for signal_number, handler in handlers.items():
        previous_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _run_single_process(command: list[str]) -> int:
    """Run a command line that does not use torchrun, and pass signals on to its process."""
    child = subprocess.Popen(command)

    def forward(signal_number: int, frame: object) -> None:
        child.send_signal(signal_number)

    def ignore(signal_number: int, frame: object) -> None:
        """Do nothing on Ctrl-C, which the terminal also sends to the child."""

    with _signal_handlers({signal.SIGINT: ignore, signal.SIGTERM: forward, signal.SIGHUP: forward}):
        return child.wait()


class _Torchrun:
    """Runs torchrun in this process, and changes how it reacts to SIGTERM.

    On its own, torchrun gives its ranks only 30 s after SIGTERM, which is too short for a step and a save. The other
    nodes then see a failure, and restart their ranks. Here the ranks get SWIFT_GUARD_GRACE, and no node restarts.
    """

    def __init__(self, hook_into_torchrun: HookIntoTorchrun) -> None:
        self._hook_into_torchrun = hook_into_torchrun
        # This or another node's launcher has received SIGTERM. A signal handler sets it, so it is a plain flag: an
        # Event takes a lock, which the interrupted code might hold.
        self._stopping = False
        self._torchrun_ended = threading.Event()
        # Never read. The error's traceback keeps torchrun's store alive, and the watchdogs still need that store until
        # the clean-up process has finished.
        self._error_holding_the_store: BaseException | None = None

    def run(self, arguments: list[str]) -> int:
        """Run torchrun with these arguments. Return 0, a rank's exit code, or -N for signal N."""
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import api
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        # torchrun's own handler raises SignalException. torchrun then sends that signal to its ranks, and stops.
        interrupt_torchrun = api._terminate_process_handler

        def on_signal(signal_number: int, frame: Any) -> None:
            """On SIGTERM, give the ranks time to save. On any other signal, let torchrun end them at once."""
            # Leave the note before the ranks get the signal, so that their watchdogs do not blame a rank.
            if signal_number != _GRACE_OVER_SIGNAL:
                mailbox.leave(mailbox.LAUNCHER_SIGNAL, signal.Signals(signal_number).name)

            if signal_number == signal.SIGTERM:
                self._stopping = True  # the two threads below do the rest
            elif self._torchrun_ended.is_set():
                return  # nothing would catch the SignalException any more
            elif signal_number == _GRACE_OVER_SIGNAL:
                interrupt_torchrun(signal.SIGKILL, frame)
            else:
                interrupt_torchrun(signal_number, frame)

        def around_restart() -> AbstractContextManager[None]:
            # A job that was told to stop must not restart.
            if self._stopping or mailbox.read(mailbox.STOPPED) is not None:
                interrupt_torchrun(signal.SIGTERM, None)
            # The failed attempt's result must not be taken for the next attempt's.
            mailbox.discard(mailbox.EXIT_CODE)
            mailbox.discard(mailbox.DIAGNOSIS)
            return ending_previous_attempt()

        options = torchrun.parse_args(arguments)
        connections.raise_soft_limit()  # on node 0, this process hosts the store

        # torchrun installs its handlers and never removes them. Listing the current ones here restores them afterwards.
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS_THAT_TORCHRUN_HANDLES}
        handlers[_GRACE_OVER_SIGNAL] = on_signal
        with (
            _signal_handlers(handlers),
            self._hook_into_torchrun(on_signal, around_restart),
            self._forwarding_sigterm(Peers(options)),
        ):
            try:
                torchrun.run(options)
            except api.SignalException as error:
                self._error_holding_the_store = error
                return_code = -error.sigval
            except ChildFailedError as error:
                self._error_holding_the_store = error
                _, first_failure = error.get_first_failure()
                return_code = first_failure.exitcode
            except Exception as error:
                # For example, the store is lost. Log the error now: Python would print it after the diagnosis, which
                # must be the last thing in the log.
                self._error_holding_the_store = error
                logger.exception('torchrun has failed with the following error.')
                return 1
            else:
                return 0
            return -signal.SIGTERM if self._stopping else return_code

    @contextlib.contextmanager
    def _forwarding_sigterm(self, peers: Peers) -> Iterator[None]:
        """During the block, pass SIGTERM on to this node's ranks and to the other nodes' launchers."""
        # These are two threads, so that a store that does not answer cannot delay the signal to the ranks.
        threads = [
            threading.Thread(target=self._forward_to_ranks, daemon=True),
            threading.Thread(target=self._exchange_with_peers, args=(peers,), daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._torchrun_ended.set()
            for thread in threads:
                # After SIGTERM, the other launchers must learn of it before this launcher exits.
                thread.join(2 * ANNOUNCE_SECONDS if self._stopping else _THREAD_EXIT_SECONDS)

    def _exchange_with_peers(self, peers: Peers) -> None:
        """Poll the other launchers until one of them, or this launcher, receives SIGTERM. Then announce the stop."""
        while not self._stopping and not self._torchrun_ended.wait(_POLL_SECONDS):
            peers.share_file_limit()
            if peers.any_is_stopping():
                self._stopping = True
        if self._stopping:
            peers.announce_stop()

    def _forward_to_ranks(self) -> None:
        """Wait for SIGTERM, send it to the ranks, and have them killed if they outlast the grace period."""
        while not self._stopping:
            if self._torchrun_ended.wait(_SIGTERM_POLL_SECONDS):
                return

        grace_seconds = settings.GRACE.get()
        logger.warning(
            f'Received SIGTERM. The ranks have {grace_seconds:g} s to finish their step and save (SWIFT_GUARD_GRACE).'
        )
        deadline = Deadline(grace_seconds + _REPORT_SECONDS)
        signalled_children: set[psutil.Process] = set()
        while not deadline.passed():
            # Look for children again each time, because torchrun may only now be starting the ranks. The helper
            # processes are children too, but they ignore SIGTERM.
            for child in set(psutil.Process().children()) - signalled_children:
                signalled_children.add(child)
                with contextlib.suppress(psutil.Error):
                    child.terminate()
            if self._torchrun_ended.wait(_POLL_SECONDS):
                return
        os.kill(os.getpid(), _GRACE_OVER_SIGNAL)
