"""The rank's side of supervision. Outside `watched`, there is no board and nothing is recorded."""

import contextlib
import faulthandler
import itertools
import os
import re
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from swift_guard.cluster import attempt
from swift_guard.cluster.children import Helper, detach
from swift_guard.cluster.link import Link
from swift_guard.supervise import pulse
from swift_guard.supervise.board import STARTING, Board
from swift_guard.supervise.stacks import Dumps

REPORT_SECONDS = 60
_COMMUNICATION = re.compile(r'gloo/transport|Connection (closed|reset) by peer|\b[NH]CCL\b|\b507048\b|\bEI000[26]\b')
_OWN_FAULT = re.compile(r'out of memory|unhandled cuda error|invalid (usage|argument)|Duplicate GPU', re.IGNORECASE)

board: Board | None = None
terminated = False
_dumps: Dumps | None = None
_sessions = itertools.count()


def _carry_on(*_: object) -> None:
    """The watchdog has seen the signal too, and will arrange the stop."""
    global terminated
    terminated = True


def _leave_forked_child_alone() -> None:
    global board
    if board and _dumps:
        board = None
        _dumps.uninstall(to_stderr=False)
        if signal.getsignal(signal.SIGTERM) is _carry_on:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_leave_forked_child_alone)


def _watch(shared: Board, dumps: Dumps, witness: Any, link: Link) -> None:
    from swift_guard.supervise.watchdog import Watchdog

    log = os.dup(2)
    detach(keep=[log, *(file.fileno() for file in dumps.files)])
    try:
        Watchdog(shared, witness, link, log).run()
    except Exception:
        os.write(log, f'[WARNING:swift-guard] This rank is no longer watched.\n{traceback.format_exc()}'.encode())


@contextlib.contextmanager
def watched() -> Iterator[None]:
    global board, _dumps
    if board or 'RANK' not in os.environ or threading.current_thread() is not threading.main_thread():
        yield
        return
    from swift_guard.supervise.witness import Witness  # only now: it needs psutil

    shared, dumps = Board.shared(), Dumps()
    shared.write('phase', STARTING)
    witness, link = Witness(shared, dumps), Link(f'swift_guard/{attempt.name()}/watchdog/{next(_sessions)}/')
    watchdog = Helper(lambda: _watch(shared, dumps, witness, link))
    board, _dumps = shared, dumps
    try:
        with dumps.installed(), pulse.running(shared), noting_errors():
            yield
    finally:
        board, shared.left = None, True
        watchdog.wait(REPORT_SECONDS if shared.raised else 2)
        watchdog.stop()
        for file in dumps.files:
            file.close()


def _only_followed(error: BaseException | None) -> bool:
    """Whether this is what a rank raises because another one has gone."""
    from torch.distributed import DistError

    if error is None or _OWN_FAULT.search(str(error)):
        return False
    of_the_network = isinstance(error, DistError) or (type(error) is RuntimeError and _COMMUNICATION.search(str(error)))
    return bool(getattr(error, 'followed', False) or of_the_network or _only_followed(error.__cause__))


@contextlib.contextmanager
def noting_errors() -> Iterator[None]:
    """The first error counts: upstream's clean-up can raise another over it, or hang."""
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 130 if isinstance(error, KeyboardInterrupt) else 1
        if board and not board.raised and code and not (board.stop_at and isinstance(error, SystemExit)):
            headline = f'{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}'[:1000]
            board.write('error', f'{headline}\n{"".join(traceback.format_exception(error))[-6000:]}')
            board.followed, board.exit_code = _only_followed(error), code if isinstance(code, int) else 1
            board.raised = True
        raise


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """After an error the phase stays, for the report."""
    previous = enter(name)
    yield
    enter(previous)


def enter(name: str) -> str:
    """Returns the phase that ends."""
    if not board:
        return ''
    previous = board.read('phase')
    if not board.raised:
        board.write('phase', name)
    board.beats += 1
    return previous


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    if not board or not _dumps or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield  # a program with its own handler keeps it
        return

    def handle(handler: Any, dumps: Dumps = _dumps) -> None:
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)
        dumps.note_sigterm()

    shared = board
    handle(_carry_on)
    shared.can_stop = True
    try:
        yield
    finally:
        if not shared.stop_at:  # otherwise the rank is on its way out, and a repeated signal must not cut that short
            shared.can_stop = False
            handle(signal.SIG_DFL)
