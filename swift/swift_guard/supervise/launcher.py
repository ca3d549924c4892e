"""Run the command that upstream's launcher has put together, and stay in charge of it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

from swift_guard import settings
from swift_guard.log import logger
from swift_guard.patching.temporary import swapped
from swift_guard.supervise import mailbox
from swift_guard.supervise.reaper import nothing_left_behind

_TORCHRUN = ['-m', 'torch.distributed.run']
_SECONDS_TO_REPORT = 15  # after the grace period, for the watchdogs to say who was late


def run(command: list[str]) -> int:
    """The exit code, as a shell would give it."""
    with nothing_left_behind():
        agent = _Agent()
        code = agent.run(command[3:]) if command[1:3] == _TORCHRUN else _run_alone(command)
        if mailbox.read(mailbox.STOPPED) is not None:
            return 128 + signal.SIGTERM
        if code and (of_the_cause := mailbox.read(mailbox.EXIT_CODE)):
            return int(of_the_cause)
        return 128 - code if code < 0 else code


@contextlib.contextmanager
def _handling(handlers: dict[int, Callable[..., Any]]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _run_alone(command: list[str]) -> int:
    child = subprocess.Popen(command)
    handlers: dict[int, Callable[..., Any]] = {signal.SIGINT: lambda *_: None}  # the terminal sends it to both
    handlers.update(dict.fromkeys((signal.SIGTERM, signal.SIGHUP), lambda number, _: child.send_signal(number)))
    with _handling(handlers):
        return child.wait()


class _Agent:
    """torchrun in this process. Left alone, it would give the ranks 30 s after SIGTERM, and then restart them."""

    def __init__(self) -> None:
        self._terminated = False
        # Holds on to torchrun's store, which the watchdogs use until the reaper has finished.
        self._failure: BaseException | None = None

    def run(self, arguments: list[str]) -> int:
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.agent.server import SimpleElasticAgent
        from torch.distributed.elastic.multiprocessing import api
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        end_now, restart = api._terminate_process_handler, SimpleElasticAgent._restart_workers

        def on_signal(number: int, frame: Any) -> None:
            if number == signal.SIGTERM:
                self._ask_the_ranks_to_stop()
            else:
                end_now(signal.SIGKILL if number == signal.SIGALRM else number, frame)

        def restart_unless_stopping(agent: Any, workers: Any) -> None:
            if self._terminated or mailbox.read(mailbox.STOPPED) is not None:
                end_now(signal.SIGTERM, None)
            mailbox.discard(mailbox.EXIT_CODE)
            restart(agent, workers)

        ending = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        replaced_by_torchrun: dict[int, Any] = {number: signal.getsignal(number) for number in ending}
        with (
            _handling({**replaced_by_torchrun, signal.SIGALRM: on_signal}),
            swapped(api, _terminate_process_handler=on_signal),
            swapped(SimpleElasticAgent, _restart_workers=restart_unless_stopping),
        ):
            try:
                torchrun.run(torchrun.parse_args(arguments))
            except api.SignalException as error:
                return -(signal.SIGTERM if self._terminated else error.sigval)
            except ChildFailedError as error:
                self._failure = error
                return -signal.SIGTERM if self._terminated else error.get_first_failure()[1].exitcode
        return 0

    def _ask_the_ranks_to_stop(self) -> None:
        import psutil

        if not self._terminated:
            self._terminated = True
            grace = settings.GRACE.get()
            logger.warning(f'SIGTERM: the ranks have {grace:g} s to finish their step and save (SWIFT_GUARD_GRACE).')
            signal.setitimer(signal.ITIMER_REAL, grace + _SECONDS_TO_REPORT)
        for child in psutil.Process().children():
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGTERM)
