"""Run the command that upstream's launcher has put together, and stay in charge of it."""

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
from swift_guard.supervision.launcher.peers import HEAR_SECONDS, Peers
from swift_guard.supervision.launcher.reaper import replacing_the_ranks, run_and_clear_up

# Within it, torchrun calls the first in place of its signal handler, and restarts the ranks within the second.
Steering = Callable[[Callable[..., None], Callable[[], AbstractContextManager[None]]], AbstractContextManager[None]]
_TORCHRUN = ['-m', 'torch.distributed.run']
_POLL_SECONDS = 0.5
_SECONDS_TO_REPORT = 15  # after the grace period, for the watchdogs to say who was late


def run(command: list[str], steering: Steering, *, quiet: bool = False) -> int:
    """The exit code, as a shell would give it."""
    agent = _Agent(steering)

    def job() -> int:
        code = agent.run(command[3:]) if command[1:3] == _TORCHRUN else _run_alone(command)
        if mailbox.read(mailbox.STOPPED) is not None:
            return 128 + signal.SIGTERM
        if code and (of_the_cause := mailbox.read(mailbox.EXIT_CODE)):
            return int(of_the_cause)
        return 128 - code if code < 0 else code

    return run_and_clear_up(job, script=next(word for word in command if word.endswith('.py')), quiet=quiet)


@contextlib.contextmanager
def _handling(handlers: dict[int, Callable[..., object]]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_alone(command: list[str]) -> int:
    child = subprocess.Popen(command)
    handlers: dict[int, Callable[..., object]] = {signal.SIGINT: lambda *_: None}  # the terminal sends it to both
    handlers.update(dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda number, _: child.send_signal(number)))
    with _handling(handlers):
        return child.wait()


class _Agent:
    """torchrun in this process. Left alone, it would give the ranks 30 s after SIGTERM, and then restart them."""

    def __init__(self, steering: Steering) -> None:
        self._steering, self._terminated = steering, False
        self._over = threading.Event()
        # Holds on to torchrun's store, which the watchdogs use until the reaper has finished.
        self._failure: BaseException | None = None

    def run(self, arguments: list[str]) -> int:
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing import api
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        end_now = api._terminate_process_handler

        def on_signal(number: int, frame: Any) -> None:
            if number != signal.SIGALRM:  # which is our own
                mailbox.leave(mailbox.LAUNCHER_SIGNAL, signal.Signals(number).name)
            if number == signal.SIGTERM:
                self._terminated = True
            elif not self._over.is_set():
                end_now(signal.SIGKILL if number == signal.SIGALRM else number, frame)

        def restart_unless_stopping() -> AbstractContextManager[None]:
            if self._terminated or mailbox.read(mailbox.STOPPED) is not None:
                end_now(signal.SIGTERM, None)
            mailbox.discard(mailbox.EXIT_CODE)
            mailbox.discard(mailbox.DIAGNOSIS)
            return replacing_the_ranks()

        options = torchrun.parse_args(arguments)
        connections.raise_soft_limit()  # on node 0, this process hosts the store
        ending = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        replaced_by_torchrun: dict[int, Any] = {number: signal.getsignal(number) for number in ending}
        with (
            _handling({**replaced_by_torchrun, signal.SIGALRM: on_signal}),
            self._steering(on_signal, restart_unless_stopping),
            self._passing_sigterm_on(Peers(options)),
        ):
            try:
                torchrun.run(options)
            except api.SignalException as error:
                self._failure = error
                return -(signal.SIGTERM if self._terminated else error.sigval)
            except ChildFailedError as error:
                self._failure = error
                return -signal.SIGTERM if self._terminated else error.get_first_failure()[1].exitcode
            except Exception as error:  # such as a lost store. Python would print it after the verdict
                self._failure = error
                logger.exception('torchrun has failed.')
                return 1
        return 0

    @contextlib.contextmanager
    def _passing_sigterm_on(self, peers: Peers) -> Iterator[None]:
        works = (self._stop_the_ranks, lambda: self._talk_to(peers))
        threads = [threading.Thread(target=work, daemon=True) for work in works]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._over.set()
            for thread in threads:
                thread.join(2 * HEAR_SECONDS if self._terminated else 0.2)

    def _talk_to(self, peers: Peers) -> None:
        while not self._terminated and not self._over.wait(_POLL_SECONDS):
            peers.share_the_file_limit()
            if peers.any_is_stopping():
                self._terminated = True
        if self._terminated:
            peers.tell()

    def _stop_the_ranks(self) -> None:
        while not self._terminated:
            if self._over.wait(0.05):
                return
        grace = settings.GRACE.get()
        logger.warning(f'SIGTERM: the ranks have {grace:g} s to finish their step and save (SWIFT_GUARD_GRACE).')
        deadline = Deadline(grace + _SECONDS_TO_REPORT)
        told: set[psutil.Process] = set()
        while not deadline.passed():
            for child in set(psutil.Process().children()) - told:  # ranks may only now be starting
                told.add(child)
                with contextlib.suppress(psutil.Error):
                    child.terminate()
            if self._over.wait(_POLL_SECONDS):
                return
        os.kill(os.getpid(), signal.SIGALRM)
