"""What a watchdog can say about its own rank."""

import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from swift_guard.cluster import identity, leftovers, mailbox
from swift_guard.cluster.waiting import Deadline, wait_until
from swift_guard.device import device_type
from swift_guard.supervision import stack_sampler, stacks
from swift_guard.supervision.shared_state import SharedState

RUNNING, SUSPENDED, RAISED, DEAD, FINISHED = 'running', 'suspended', 'raised', 'dead', 'finished'
_FATAL_SIGNALS = {
    'Segmentation fault': 'SIGSEGV',
    'Aborted': 'SIGABRT',
    'Bus error': 'SIGBUS',
    'Illegal instruction': 'SIGILL',
    'Floating': 'SIGFPE',
}


@dataclass
class RankStatus:
    rank: int
    node: str
    state: str
    phase: str = ''
    step: int = 0
    time: float = 0.0
    followed: bool = False
    exit_code: int = 1
    signal: str = ''
    killed_by: str = ''
    error: str = ''
    collective: str = ''
    batch: str = ''
    stack: stacks.Stack = field(default_factory=list)
    device: str = ''
    aborted_while_idle: bool = False
    launcher_signal: str = ''  # set if the rank ended only because its launcher got this signal


def _out_of_memory_kills() -> int:
    """Of this container if the kernel tells, and otherwise of the machine."""
    with contextlib.suppress(OSError):
        group = Path('/proc/self/cgroup').read_text().rpartition('0::')[2].strip()
        for path in (Path(f'/sys/fs/cgroup{group}/memory.events'), Path('/proc/vmstat')):
            if path.is_file() and (count := re.search(r'^oom_kill (\d+)', path.read_text(), re.MULTILINE)):
                return int(count[1])
    return 0


def _signal_from_the_launcher(status: RankStatus) -> str:
    """Return the signal that ended the rank, if the rank got it only because its launcher did."""
    own = 'SIGINT' if status.error.startswith('KeyboardInterrupt') else status.signal
    if own == 'SIGKILL' and mailbox.read(mailbox.LAUNCHER_KILLED) is not None:
        return own
    return own if own == mailbox.read(mailbox.LAUNCHER_SIGNAL) else ''


class RankInspector:
    """Created in the rank, and used in its forked watchdog."""

    def __init__(self, shared: SharedState, dumps: stacks.Dumps) -> None:
        self.pid, self._shared, self._dumps = os.getpid(), shared, dumps
        self.device = device_type()
        self._kills_before = _out_of_memory_kills()
        self.failed_at = 0.0
        self._wait_status: int | None = None
        self._got_sigterm = False
        self._unhandled: tuple[int, Deadline] | None = None

    def alive(self) -> bool:
        return os.getppid() == self.pid

    def failed(self) -> bool:
        if not self.failed_at and (self._shared.raised or not self.alive()):
            self.failed_at = time.time()
            with contextlib.suppress(OSError, ValueError):  # readable until torchrun has collected it
                fields = Path(f'/proc/{self.pid}/stat').read_text().rpartition(')')[2].split()
                self._wait_status = int(fields[49]) if fields[0] == 'Z' else None
        return bool(self.failed_at)

    def got_sigterm(self) -> bool:
        self._got_sigterm |= self._dumps.sigterm_came()
        return self._got_sigterm

    def told_to_stop(self) -> bool:
        """The rank's handler says so. If the rank stays in native code, that the signal came has to do."""
        shared = self._shared
        if self._dumps.sigterm_came():
            self._got_sigterm, self._unhandled = True, (shared.beats, Deadline(3 * stack_sampler.SECONDS))
        if self._unhandled and self._unhandled[0] != shared.beats:  # it went on, so a handler of the job's own ran
            self._unhandled = None
        return shared.terminated or bool(self._unhandled and self._unhandled[1].passed() and not shared.own_handler)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive():
                os.kill(self.pid, number)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            if not self.alive():
                return
            rank = psutil.Process(self.pid)
            children = [
                each
                for each in rank.children(recursive=True)
                if not leftovers.may_outlive_job(each, job_succeeded=False)
            ]
            leftovers.warn_before_ending([rank, *children])
            self.signal(signal.SIGKILL)
            for child in children:
                with contextlib.suppress(psutil.Error):
                    if child.pid != os.getpid():
                        child.kill()

    def status(self, *, idle: bool, ending: bool) -> RankStatus:
        """`idle`: the job has stood still for longer than a collective takes. `ending`: it will not go on."""
        shared = self._shared
        status = RankStatus(identity.rank(), identity.node_name(), RUNNING, shared.read('phase'), shared.step)
        status.stack, status.device = stacks.frames(shared.read('last_seen')), self.device
        if not self.failed():
            self._question(status, ending)
        if self.failed():
            status.time = self.failed_at
            if shared.raised:
                status.state, status.error = RAISED, shared.read('error')
                status.followed, status.exit_code = shared.followed, shared.exit_code
            else:
                self._examine(status, idle)
            status.launcher_signal = _signal_from_the_launcher(status)
        status.batch = shared.read('batch')
        return status

    def _question(self, status: RankStatus, ending: bool) -> None:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                status.state = SUSPENDED
                return
        shared = self._shared
        shared.write('collective', '')
        shared.collective_wanted = True
        answered = wait_until(
            lambda: not shared.collective_wanted or self.failed(), 3 * stack_sampler.SECONDS, stack_sampler.SECONDS / 10
        )
        status.stack, status.collective = stacks.frames(shared.read('last_seen')), shared.read('collective')
        if not answered and ending:  # the GIL is held, so the last stack is an old one
            self._dumps.requested.truncate(0)
            self.signal(stacks.DUMP)
            time.sleep(0.2)
            status.stack = self._dumps.working_stack(self._dumps.read(self._dumps.requested)) or status.stack

    def _examine(self, status: RankStatus, idle: bool) -> None:
        status.state, dump = DEAD, self._dumps.read(self._dumps.fatal)
        status.stack = self._dumps.working_stack(dump) or status.stack
        code = None if self._wait_status is None else os.waitstatus_to_exitcode(self._wait_status)
        if named := [name for text, name in _FATAL_SIGNALS.items() if f'Fatal Python error: {text}' in dump]:
            status.signal = named[0]
        elif code is not None and code >= 0:
            status.exit_code = code or 1
            return
        elif code is not None and -code in list(signal.Signals):
            status.signal = signal.Signals(-code).name
        else:
            status.signal = 'SIGTERM' if self.got_sigterm() and not self._shared.can_stop else 'SIGKILL'
        status.exit_code = 128 + signal.Signals[status.signal]
        status.aborted_while_idle = idle and status.signal == 'SIGABRT' and 'Current thread' not in dump
        status.followed = status.signal == 'SIGTERM'  # torchrun's answer to another rank's failure
        if status.signal == 'SIGKILL' and mailbox.read(mailbox.LAUNCHER_KILLED) is not None:
            status.killed_by = 'its launcher was killed'
        elif status.signal == 'SIGKILL' and _out_of_memory_kills() > self._kills_before:
            status.killed_by = 'the host ran out of memory'
