"""The rank's side of supervision. Outside `watched`, there is no shared state and nothing is recorded."""

import contextlib
import itertools
import os
import re
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from swift_guard.cluster import attempt, connections, sigterm
from swift_guard.cluster.children import Helper, detach
from swift_guard.cluster.identity import rank_name
from swift_guard.cluster.link import Link
from swift_guard.cluster.waiting import wait_until
from swift_guard.run.phases import STARTING
from swift_guard.supervision import signals, stack_sampler
from swift_guard.supervision.shared_state import SharedState
from swift_guard.supervision.stacks import Dumps, drop_our_wrappers

REPORT_SECONDS = 60
_COMMUNICATION = re.compile(r'gloo/transport|Connection (closed|reset) by peer|\b[NH]CCL\b|\b507048\b|\bEI000[26]\b')
_OWN_FAULT = re.compile(r'out of memory|unhandled cuda error|invalid (usage|argument)|Duplicate GPU', re.IGNORECASE)

shared: SharedState | None = None
_dumps: Dumps | None = None
_watchdog: Helper | None = None
_catch: signals.Catch | None = None
_sessions = itertools.count()


def _carry_on() -> None:
    """The watchdog arranges the stop."""
    if shared and _watchdog and not _watchdog.running():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    sigterm.received = True
    if shared:
        shared.terminated = True


def _look_around() -> None:
    if shared and _watchdog and _watchdog.running():
        shared.own_handler = bool(_catch and not _catch.in_force())


def _stop_watching() -> None:
    global shared
    shared = None
    if _dumps:
        _dumps.uninstall()


def _watch(own: SharedState, dumps: Dumps, inspector: Any, link: Link) -> None:
    from swift_guard.supervision.watchdog import Watchdog

    detach(keep=[file.fileno() for file in dumps.files])
    Watchdog(own, inspector, link).run()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    global shared, _dumps, _watchdog
    if shared or 'RANK' not in os.environ or threading.current_thread() is not threading.main_thread():
        yield
        return
    if not connections.have_room_for(connections.WATCHDOG):
        yield
        return
    from swift_guard.supervision.inspector import RankInspector

    if _watchdog:  # of an earlier run, waiting for this process to exit
        _watchdog.stop()
    own, dumps, pid = SharedState.shared(), Dumps(), os.getpid()
    own.write('phase', STARTING)
    inspector, link = RankInspector(own, dumps), Link(f'swift_guard/{attempt.name()}/watchdog/{next(_sessions)}/')
    _watchdog = watchdog = Helper(lambda: _watch(own, dumps, inspector, link), f'watchdog of {rank_name()}')
    shared, _dumps = own, dumps
    dumps.install()
    signals.undo_in_children(_stop_watching)

    def note_the_exit() -> None:
        if os.getpid() == pid:
            own.exiting = True

    threading._register_atexit(note_the_exit)  # type: ignore[attr-defined]  # atexit comes after the wait for threads
    try:
        with stack_sampler.running(own, _look_around), noting_errors():
            yield
    finally:
        if os.getpid() == pid:  # a forked child that calls sys.exit unwinds through here too
            shared, own.left = None, True
            wait_until(lambda: own.released or not watchdog.running(), REPORT_SECONDS if own.raised else 2, 0.02)
            signals.forget(_stop_watching)
            _stop_watching()


def stop_detecting_hangs() -> None:
    """The rank can no longer report its progress, so the watchdog must not take its silence for a hang."""
    if shared:
        shared.blind = True


def _expect_the_exit() -> None:
    """Tell the watchdog that the exit which follows is no failure."""
    if shared:
        shared.stop_at = shared.stop_at or 1


sigterm.before_exit.append(_expect_the_exit)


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
        if shared:
            drop_our_wrappers(error)
        code = error.code if isinstance(error, SystemExit) else 130 if isinstance(error, KeyboardInterrupt) else 1
        if shared and not shared.raised and code and not (shared.stop_at and isinstance(error, SystemExit)):
            headline = f'{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}'[:1000]
            shared.write('error', f'{headline}\n{"".join(traceback.format_exception(error))[-6000:]}')
            shared.followed, shared.exit_code = _only_followed(error), code if isinstance(code, int) else 1
            shared.raised = True
        raise


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """After an error the phase stays, for the report."""
    previous = enter(name)
    yield
    enter(previous)


def enter(name: str) -> str:
    """Returns the phase that ends."""
    if not shared:
        return ''
    previous = shared.read('phase')
    if not shared.raised:
        shared.write('phase', name)
    shared.beats += 1
    return previous


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    global _catch
    if not shared or not _dumps or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield  # a program with its own handler keeps it
        return
    from swift_guard.supervision import workers

    own, dumps = shared, _dumps
    dumps.leave_sigterm_alone()
    _catch = catch = signals.Catch(_carry_on, dumps.signalled.fileno())
    own.can_stop = True
    try:
        with workers.needed():
            yield
    finally:
        if shared and own.stop_at:  # the rank is on its way out, and a repeated signal must not cut that short
            catch.close_pipe()
        elif shared:
            own.can_stop, _catch = False, None
            catch.end()
            dumps.note_a_fatal_sigterm()
