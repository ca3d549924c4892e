"""Find out, from a watchdog process, what its rank is doing or how the rank has died."""

import contextlib
import json
import os
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from swift_guard.cluster import identity, leftovers, mailbox
from swift_guard.cluster.waiting import Deadline, wait_until
from swift_guard.device import device_type
from swift_guard.supervision import stack_sampler, stacks
from swift_guard.supervision.shared_state import SharedState
from swift_guard.supervision.stack_dumps import DUMP_SIGNAL, StackDumps
from swift_guard.upstream import Json

# The states of a rank. Failure reports store these words, so they must not change.
RUNNING = 'running'
SUSPENDED = 'suspended'  # by SIGSTOP or a debugger
RAISED = 'raised'  # an exception ended the run
DEAD = 'dead'  # the process ended without an exception
FINISHED = 'finished'

# What faulthandler writes after "Fatal Python error: ", and the signal that it means.
_FATAL_SIGNALS = {
    'Segmentation fault': 'SIGSEGV',
    'Aborted': 'SIGABRT',
    'Bus error': 'SIGBUS',
    'Illegal instruction': 'SIGILL',
    'Floating': 'SIGFPE',
}
# A rank that has not reacted after this many intervals of its stack sampler is taken to be stuck in native code.
_REACTION_INTERVALS = 3
_STACK_DUMP_SECONDS = 0.2  # the time that faulthandler gets to write the stacks

# Positions in /proc/PID/stat after the process name. proc(5) numbers these fields 3 and 52.
_STAT_STATE = 0
_STAT_EXIT_CODE = 49


@dataclass
class RankStatus:
    """What a watchdog knows about its rank. The field names are the keys of `cause` in a failure report."""

    rank: int
    node: str
    state: str
    phase: str = ''
    step: int = 0
    time: float = 0.0  # when the rank failed, in seconds since the epoch
    followed: bool = False  # the rank failed only because another rank had failed
    exit_code: int = 1
    signal: str = ''  # the name of the signal that killed the rank
    killed_by: str = ''  # the reason for a SIGKILL, if known
    error: str = ''  # the exception: a headline, and then the traceback
    collective: str = ''  # the collective in which the rank waits, according to the flight recorder
    batch: str = ''  # the current step's micro-batches, one per line
    stack: stacks.Stack = field(default_factory=list)
    device: str = ''
    aborted_while_idle: bool = False  # a native thread aborted the rank during a pause, as NCCL's watchdog does
    launcher_signal: str = ''  # set if the rank ended only because its launcher received this signal
    kept_activations: Json | None = None  # see run/kept_activations.py


class _UnhandledSigterm(NamedTuple):
    """A SIGTERM that has reached the rank, although swift-guard's handler may not have run yet."""

    progress_count: int  # the rank's count when the signal arrived
    deadline: Deadline


class RankInspector:
    """Examines and signals one rank. Create it in the rank, and use it in the watchdog that the rank then forks."""

    def __init__(self, shared: SharedState, dumps: StackDumps) -> None:
        self.pid = os.getpid()
        self.device = device_type()
        self.failed_at = 0.0  # when the failure was first seen, in seconds since the epoch
        self._shared = shared
        self._dumps = dumps
        self._oom_kills_at_start = _count_oom_kills()
        self._wait_status: int | None = None
        self._sigterm_arrived = False
        self._unhandled_sigterm: _UnhandledSigterm | None = None

    def is_alive(self) -> bool:
        # The kernel gives the watchdog a new parent as soon as the rank dies.
        return os.getppid() == self.pid

    def has_failed(self) -> bool:
        """Return whether the rank has raised an exception or died. Call this often, or the exit status may be lost."""
        if not self.failed_at and (self._shared.raised or not self.is_alive()):
            self.failed_at = time.time()
            self._wait_status = _read_wait_status(self.pid)
        return bool(self.failed_at)

    def was_told_to_stop(self) -> bool:
        """Return whether the rank has received a SIGTERM that swift-guard must act on.

        Normally swift-guard's handler in the rank notes it. No handler runs while the rank is stuck in native code, so
        after a short wait the signal's arrival alone counts too.
        """
        shared = self._shared
        if self._dumps.sigterm_arrived():
            self._sigterm_arrived = True
            deadline = Deadline(_REACTION_INTERVALS * stack_sampler.INTERVAL_SECONDS)
            self._unhandled_sigterm = _UnhandledSigterm(shared.progress_count, deadline)

        if self._unhandled_sigterm is not None and self._unhandled_sigterm.progress_count != shared.progress_count:
            # The rank has run Python since the signal, so a handler has run. If that was not swift-guard's handler,
            # the job has its own.
            self._unhandled_sigterm = None

        if shared.sigterm_handled:
            return True
        if self._unhandled_sigterm is None:
            return False
        return self._unhandled_sigterm.deadline.passed() and not shared.job_handles_sigterm

    def kill(self) -> None:
        """Kill the rank and its descendants, except this watchdog and the processes that the user wants to keep."""
        if not self.is_alive():
            return
        with contextlib.suppress(psutil.Error):
            # List the descendants first. After the rank's death they have another parent, and cannot be found.
            rank_process = psutil.Process(self.pid)
            children = [
                child
                for child in rank_process.children(recursive=True)
                if not leftovers.may_outlive_job(child, job_succeeded=False)
            ]
            leftovers.warn_before_ending([rank_process, *children])
            self._send_signal(signal.SIGKILL)
            for child in children:
                if child.pid != os.getpid():
                    with contextlib.suppress(psutil.Error):
                        child.kill()

    def status(self, *, idle: bool, ending: bool) -> RankStatus:
        """Describe the rank.

        Args:
            idle: The job has made no progress for longer than a collective takes.
            ending: The job will be ended anyway, so it is acceptable to risk crashing the rank for a better stack.
        """
        shared = self._shared
        status = RankStatus(identity.rank(), identity.node_name(), RUNNING, shared.read('phase'), shared.step)
        status.stack = stacks.parse(shared.read('last_stack'))
        status.device = self.device

        if not self.has_failed():
            self._describe_live_rank(status, ending)
        # This is no `else`, because the rank may have failed while it was being asked.
        if self.has_failed():
            status.time = self.failed_at
            if shared.raised:
                self._describe_exception(status)
            else:
                self._describe_death(status, idle)
            status.launcher_signal = _signal_from_launcher(status)

        status.batch = shared.read('batch')
        with contextlib.suppress(ValueError):  # the text is empty unless the job keeps activations
            status.kept_activations = json.loads(shared.read('kept_activations'))
        return status

    def _describe_live_rank(self, status: RankStatus, ending: bool) -> None:
        """Ask the rank for its current stack and its pending collective, and add them to the status."""
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                status.state = SUSPENDED
                return

        # Clear the old answer before asking, or the new answer could be erased.
        shared = self._shared
        shared.write('collective', '')
        shared.collective_requested = True
        answered = wait_until(
            lambda: not shared.collective_requested or self.has_failed(),
            seconds=_REACTION_INTERVALS * stack_sampler.INTERVAL_SECONDS,
            pause=stack_sampler.INTERVAL_SECONDS / 10,
        )
        status.stack = stacks.parse(shared.read('last_stack'))
        status.collective = shared.read('collective')

        if not answered and ending:
            # Native code holds the GIL, so the sampler cannot run and its last stack is outdated. faulthandler needs no
            # GIL, but can crash a running process.
            self._dumps.clear_requested_dump()
            self._send_signal(DUMP_SIGNAL)
            time.sleep(_STACK_DUMP_SECONDS)
            status.stack = self._dumps.stack_from(self._dumps.read_requested_dump()) or status.stack

    def _describe_exception(self, status: RankStatus) -> None:
        status.state = RAISED
        status.error = self._shared.read('error')
        status.followed = self._shared.followed
        status.exit_code = self._shared.exit_code

    def _describe_death(self, status: RankStatus, idle: bool) -> None:
        """Add to the status how the rank died: its last stack, its exit code, and the signal if there was one."""
        status.state = DEAD
        dump = self._dumps.read_crash_dump()
        status.stack = self._dumps.stack_from(dump) or status.stack

        exit_code = None  # negative for a signal, as in `subprocess`
        if self._wait_status is not None:
            exit_code = os.waitstatus_to_exitcode(self._wait_status)

        fatal_signal = _fatal_signal_in(dump)
        if fatal_signal:
            status.signal = fatal_signal
        elif exit_code is not None and exit_code >= 0:
            # The rank exited in the middle of the run, as with `os._exit`. That is a failure even with code 0.
            status.exit_code = exit_code or 1
            return
        elif exit_code is not None and -exit_code in list(signal.Signals):
            status.signal = signal.Signals(-exit_code).name
        elif self._sigterm_ever_arrived() and not self._shared.catches_sigterm:
            status.signal = 'SIGTERM'
        else:
            status.signal = _signal_without_a_trace()

        status.exit_code = 128 + signal.Signals[status.signal]
        # faulthandler marks the crashing thread as "Current thread" only if that is a Python thread.
        status.aborted_while_idle = idle and status.signal == 'SIGABRT' and 'Current thread' not in dump
        # torchrun sends SIGTERM to the remaining ranks after one rank has failed.
        status.followed = status.signal == 'SIGTERM'
        if status.signal == 'SIGKILL':
            status.killed_by = self._reason_for_sigkill()

    def _reason_for_sigkill(self) -> str:
        """Return why the rank received SIGKILL, or '' if unknown. run/remedies.py matches "host ran out of memory"."""
        if mailbox.read(mailbox.LAUNCHER_KILLED) is not None:
            return 'its launcher was killed'
        if _count_oom_kills() > self._oom_kills_at_start:
            return 'the host ran out of memory'
        return ''

    def _sigterm_ever_arrived(self) -> bool:
        if self._dumps.sigterm_arrived():
            self._sigterm_arrived = True
        return self._sigterm_arrived

    def _send_signal(self, signal_number: int) -> None:
        # Check first: a dead rank's process id may already belong to another process.
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)


def _read_wait_status(pid: int) -> int | None:
    """Return the wait status of a process that has ended, or None if it cannot be read.

    Only a parent can wait for a process. But /proc shows a zombie's status until torchrun has waited for it.
    """
    with contextlib.suppress(OSError, ValueError):
        _, _, after_name = Path(f'/proc/{pid}/stat').read_text().rpartition(')')
        fields = after_name.split()
        if fields[_STAT_STATE] == 'Z':
            return int(fields[_STAT_EXIT_CODE])
    return None


def _signal_without_a_trace() -> str:
    """Return the signal that has most likely ended a rank whose exit status is lost, and which left no dump."""
    passed_on = mailbox.read(mailbox.LAUNCHER_SIGNAL)
    if passed_on and passed_on != 'SIGTERM':  # A rank outlives SIGTERM until it has saved, and records its arrival.
        return passed_on
    return 'SIGKILL'


def _fatal_signal_in(dump: str) -> str:
    """Return the name of the signal that a faulthandler dump reports, or ''."""
    for description, signal_name in _FATAL_SIGNALS.items():
        if f'Fatal Python error: {description}' in dump:
            return signal_name
    return ''


def _count_oom_kills() -> int:
    """Return the number of out-of-memory kills so far in this container or, if that is unknown, on the machine."""
    with contextlib.suppress(OSError):
        _, _, cgroup = Path('/proc/self/cgroup').read_text().rpartition('0::')  # the line for cgroup v2
        for path in (Path(f'/sys/fs/cgroup{cgroup.strip()}/memory.events'), Path('/proc/vmstat')):
            if not path.is_file():
                continue
            match = re.search(r'^oom_kill (\d+)', path.read_text(), re.MULTILINE)
            if match:
                return int(match[1])
    return 0


def _signal_from_launcher(status: RankStatus) -> str:
    """Return the name of the signal that ended the rank, if its launcher got that signal first. Else return ''."""
    signal_name = status.signal
    if status.error.startswith('KeyboardInterrupt'):
        signal_name = 'SIGINT'

    if signal_name == 'SIGKILL' and mailbox.read(mailbox.LAUNCHER_KILLED) is not None:
        return signal_name
    if signal_name == mailbox.read(mailbox.LAUNCHER_SIGNAL):
        return signal_name
    return ''
