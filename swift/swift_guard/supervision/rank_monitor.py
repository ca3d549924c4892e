"""The rank's side of supervision: start the watchdog, and tell it what the rank is doing.

`watched` starts the watchdog. Outside that block `shared` is None, and the other functions record nothing.
"""

import contextlib
import itertools
import os
import re
import signal
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from swift_guard.cluster import attempt, connections, sigterm
from swift_guard.cluster.children import Helper, detach
from swift_guard.cluster.identity import rank_name
from swift_guard.cluster.link import Link
from swift_guard.cluster.waiting import progress_listeners, wait_until
from swift_guard.run.phases import STARTING
from swift_guard.supervision import signals, stack_sampler
from swift_guard.supervision.shared_state import SharedState
from swift_guard.supervision.stack_dumps import StackDumps
from swift_guard.supervision.stacks import drop_wrapper_frames

if TYPE_CHECKING:
    from swift_guard.supervision.inspector import RankInspector

# The longest time that a rank waits for its watchdog at the end of the run.
_WAIT_AFTER_ERROR_SECONDS = 60  # the watchdogs diagnose the job and write the report
_WAIT_AFTER_SUCCESS_SECONDS = 2
_POLL_SECONDS = 0.02

_MAX_HEADLINE_CHARACTERS = 1000
_MAX_TRACEBACK_CHARACTERS = 6000

# What gloo, NCCL and HCCL say when a peer has gone or does not answer. 507048, EI0002 and EI0006 come from Ascend.
_COMMUNICATION_ERROR = re.compile(
    r'gloo/transport|Connection (closed|reset) by peer|\b[NH]CCL\b|\b507048\b|\bEI000[26]\b'
)
# Faults of this rank itself, even if a communication library reports them.
_LOCAL_ERROR = re.compile(r'out of memory|unhandled cuda error|invalid (usage|argument)|Duplicate GPU', re.IGNORECASE)

shared: SharedState | None = None
_dumps: StackDumps | None = None
_watchdog: Helper | None = None
_sigterm_catcher: signals.SigtermCatcher | None = None
_run_numbers = itertools.count()  # a program can train several times, and each run needs its own keys in the store


# Starting and stopping the watchdog.


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Run the block under a watchdog process. Do nothing if one is already running, or if none can run here."""
    global shared, _dumps, _watchdog
    if not _can_start_watchdog():
        yield
        return
    from swift_guard.supervision.inspector import RankInspector

    # The watchdog of an earlier run in this process is still waiting for the process to exit.
    if _watchdog:
        _watchdog.stop()

    # Everything that the watchdog uses must exist before the fork.
    rank_pid = os.getpid()
    shared_state = SharedState.allocate()
    dumps = StackDumps()
    shared_state.write('phase', STARTING)
    inspector = RankInspector(shared_state, dumps)
    link = Link(f'swift_guard/{attempt.name()}/watchdog/{next(_run_numbers)}/')
    watchdog = Helper(lambda: _run_watchdog(shared_state, dumps, inspector, link), f'watchdog of {rank_name()}')

    # The rest comes after the fork, so that the watchdog does not inherit the signal handlers.
    _watchdog = watchdog
    shared = shared_state
    _dumps = dumps
    dumps.install()
    # A data loader worker must not write to its parent's shared memory or stack dumps.
    signals.undo_in_children(_stop_recording)

    def record_interpreter_exit() -> None:
        if os.getpid() == rank_pid:
            shared_state.interpreter_exiting = True

    # `atexit` is too late: it runs only after Python has waited for all threads, and that wait is what can hang.
    threading._register_atexit(record_interpreter_exit)  # type: ignore[attr-defined]
    try:
        with stack_sampler.running(shared_state, _check_watchdog_and_handler), recording_errors():
            yield
    finally:
        if os.getpid() == rank_pid:  # a forked child that calls sys.exit also passes through here
            shared = None
            shared_state.run_ended = True
            _wait_for_watchdog(shared_state, watchdog)
            signals.cancel_undo(_stop_recording)
            _stop_recording()


def _can_start_watchdog() -> bool:
    if shared is not None or 'RANK' not in os.environ:
        return False
    if threading.current_thread() is not threading.main_thread():  # only the main thread can install signal handlers
        return False
    return connections.have_room_for(connections.WATCHDOG)


def _run_watchdog(shared_state: SharedState, dumps: StackDumps, inspector: 'RankInspector', link: Link) -> None:
    """Run the watchdog's main loop. This runs in the forked process."""
    from swift_guard.supervision.watchdog import Watchdog

    detach(keep=[file.fileno() for file in dumps.files])
    Watchdog(shared_state, inspector, link).run()


def _wait_for_watchdog(shared_state: SharedState, watchdog: Helper) -> None:
    """Wait until the watchdog is done with the store. After this rank exits, torchrun may shut the store down."""
    seconds = _WAIT_AFTER_ERROR_SECONDS if shared_state.raised else _WAIT_AFTER_SUCCESS_SECONDS
    wait_until(lambda: shared_state.watchdog_done or not watchdog.running(), seconds, _POLL_SECONDS)


def _stop_recording() -> None:
    global shared
    shared = None
    if _dumps:
        _dumps.uninstall()


def _check_watchdog_and_handler() -> None:
    """Record whether the job has installed its own SIGTERM handler. The stack sampler calls this regularly.

    The call to `running` also logs a warning if the watchdog has been killed.
    """
    if shared and _watchdog and _watchdog.running():
        shared.job_handles_sigterm = bool(_sigterm_catcher and not _sigterm_catcher.is_installed())


def stop_detecting_hangs() -> None:
    """Tell the watchdog that this rank can no longer report its progress, so that it does not report a hang."""
    if shared:
        shared.progress_unknown = True


def _count_progress() -> None:
    if shared:
        shared.progress_count += 1


progress_listeners.append(_count_progress)


# Phases.


def enter_phase(name: str) -> str:
    """Tell the watchdog that the rank is now in this phase of run/phases.py, and return the previous phase.

    Each call counts as progress.
    """
    if not shared:
        return ''
    previous_phase = shared.read('phase')
    if not shared.raised:  # the report must name the phase in which the error happened
        shared.write('phase', name)
    shared.progress_count += 1
    return previous_phase


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Switch to this phase for the block. If the block raises, the phase stays, so that the report can name it."""
    previous_phase = enter_phase(name)
    yield
    enter_phase(previous_phase)


# Errors.


@contextlib.contextmanager
def recording_errors() -> Iterator[None]:
    """Pass an exception from the block on to the watchdog, and raise it again.

    Only the rank's first exception is recorded. ms-swift's clean-up code can afterwards raise another one, or hang.
    """
    try:
        yield
    except BaseException as error:
        if shared:
            drop_wrapper_frames(error)
            _record_error(shared, error)
        raise


def _record_error(shared_state: SharedState, error: BaseException) -> None:
    """Write the rank's first exception to the shared memory. Ignore an exit with code 0, and a stop after SIGTERM."""
    exit_code = _exit_code_for(error)
    is_stop_after_sigterm = isinstance(error, SystemExit) and shared_state.stop_step != 0
    if shared_state.raised or exit_code == 0 or is_stop_after_sigterm:
        return

    first_line, _, _ = str(error).strip().partition('\n')
    headline = f'{type(error).__name__}: {first_line}'[:_MAX_HEADLINE_CHARACTERS]
    innermost_frames = ''.join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARACTERS:]
    shared_state.write('error', f'{headline}\n{innermost_frames}')
    shared_state.followed = _is_caused_by_another_rank(error)
    shared_state.exit_code = exit_code
    # Set this last. The watchdog reads the other fields as soon as it sees it.
    shared_state.raised = True


def _exit_code_for(error: BaseException) -> int:
    """Return the exit code of a process that this exception ends."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SystemExit):
        if not error.code:
            return 0
        if isinstance(error.code, int):
            return error.code
    return 1


def _is_caused_by_another_rank(error: BaseException | None) -> bool:
    """Return whether this is the kind of error that a rank raises because another rank has failed."""
    from torch.distributed import DistError

    if error is None or _LOCAL_ERROR.search(str(error)):
        return False
    if getattr(error, 'followed', False) or isinstance(error, DistError):
        return True
    if type(error) is RuntimeError and _COMMUNICATION_ERROR.search(str(error)):
        return True
    return _is_caused_by_another_rank(error.__cause__)


# SIGTERM.


@contextlib.contextmanager
def catching_sigterm() -> Iterator[None]:
    """Keep the rank alive if SIGTERM arrives during the block, so that the watchdogs can arrange a save and a stop."""
    global _sigterm_catcher
    # A program that has its own handler keeps it.
    if not shared or not _dumps or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    from swift_guard.supervision import workers

    shared_state = shared
    dumps = _dumps

    # faulthandler must release the signal first. Releasing it later would remove the new handler.
    dumps.stop_recording_sigterm()
    catcher = signals.SigtermCatcher(_on_sigterm, dumps.signal_writer.fileno())
    _sigterm_catcher = catcher
    shared_state.catches_sigterm = True
    try:
        with workers.surviving_sigterm():
            yield
    finally:
        # `shared` is None in a forked child that passes through here. The child must not change its parent's state.
        if shared and shared_state.stop_step:
            # The rank is already exiting. The handler stays, so that a repeated signal does not cut the exit short.
            catcher.release_wakeup_pipe()
        elif shared:
            shared_state.catches_sigterm = False
            _sigterm_catcher = None
            catcher.uninstall()
            dumps.record_fatal_sigterm()


def _on_sigterm() -> None:
    """Record the signal and let the rank continue. The watchdogs then agree on the step after which to stop."""
    if shared and _watchdog and not _watchdog.running():
        # Without a watchdog, nothing would ever stop this rank. Let the signal end it, as in unpatched ms-swift.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    sigterm.received = True
    if shared:
        shared.sigterm_handled = True


def _expect_exit() -> None:
    """Mark the coming SystemExit as a stop after SIGTERM, which is no failure."""
    # A rank can stop before training begins, and then no step has been agreed. Any value but 0 has the same effect.
    if shared and not shared.stop_step:
        shared.stop_step = 1


sigterm.before_exit.append(_expect_exit)
