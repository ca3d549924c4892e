"""What a watchdog can say about its own rank."""

import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from swift_guard.cluster import identity
from swift_guard.device.accelerator import device_type
from swift_guard.supervise import mailbox, pulse, stacks
from swift_guard.supervise.board import Board

RUNNING, SUSPENDED, RAISED, DEAD, FINISHED = 'running', 'suspended', 'raised', 'dead', 'finished'
_FATAL_SIGNALS = {
    'Segmentation fault': 'SIGSEGV',
    'Aborted': 'SIGABRT',
    'Bus error': 'SIGBUS',
    'Illegal instruction': 'SIGILL',
    'Floating': 'SIGFPE',
}


@dataclass
class Account:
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


def _out_of_memory_kills() -> int:
    """Of this container if the kernel tells, and otherwise of the machine."""
    with contextlib.suppress(OSError):
        group = Path('/proc/self/cgroup').read_text().rpartition('0::')[2].strip()
        for path in (Path(f'/sys/fs/cgroup{group}/memory.events'), Path('/proc/vmstat')):
            if path.is_file() and (count := re.search(r'^oom_kill (\d+)', path.read_text(), re.MULTILINE)):
                return int(count[1])
    return 0


class Witness:
    """Created in the rank, and used in its forked watchdog."""

    def __init__(self, board: Board, dumps: stacks.Dumps) -> None:
        self.pid, self._board, self._dumps = os.getpid(), board, dumps
        self.device = device_type()
        self._kills_before = _out_of_memory_kills()
        self.failed_at = 0.0
        self._wait_status: int | None = None

    def alive(self) -> bool:
        return os.getppid() == self.pid

    def failed(self) -> bool:
        if not self.failed_at and (self._board.raised or not self.alive()):
            self.failed_at = time.time()
            with contextlib.suppress(OSError, ValueError):  # readable until torchrun has collected it
                fields = Path(f'/proc/{self.pid}/stat').read_text().rpartition(')')[2].split()
                self._wait_status = int(fields[49]) if fields[0] == 'Z' else None
        return bool(self.failed_at)

    def got_sigterm(self) -> bool:
        return os.fstat(self._dumps.terminated.fileno()).st_size > 0

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive():
                os.kill(self.pid, number)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True) if self.alive() else []
            self.signal(signal.SIGKILL)
            for child in children:
                if child.pid != os.getpid():
                    child.kill()

    def account(self, idle: bool) -> Account:
        """`idle`: the job has stood still for longer than a collective takes."""
        board = self._board
        account = Account(identity.rank(), identity.node_name(), RUNNING, board.read('phase'), board.step)
        account.stack, account.device = stacks.frames(board.read('last_seen')), self.device
        if not self.failed():
            self._question(account)
        if self.failed():
            account.time = self.failed_at
            if board.raised:
                account.state, account.error = RAISED, board.read('error')
                account.followed, account.exit_code = board.followed, board.exit_code
            else:
                self._examine(account, idle)
        account.batch = board.read('batch')
        return account

    def _question(self, account: Account) -> None:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                account.state = SUSPENDED
                return
        self._board.write('collective', '')
        self._board.collective_wanted = True
        self._dumps.requested.truncate(0)
        self.signal(stacks.DUMP)
        deadline = time.monotonic() + 3 * pulse.SECONDS  # its thread cannot answer while the GIL is held
        time.sleep(0.2)
        while self._board.collective_wanted and time.monotonic() < deadline and not self.failed():
            time.sleep(0.05)
        account.stack = self._dumps.working_stack(self._dumps.read(self._dumps.requested)) or account.stack
        account.collective = self._board.read('collective')

    def _examine(self, account: Account, idle: bool) -> None:
        account.state, dump = DEAD, self._dumps.read(self._dumps.fatal)
        account.stack = self._dumps.working_stack(dump) or account.stack
        code = None if self._wait_status is None else os.waitstatus_to_exitcode(self._wait_status)
        if named := [name for text, name in _FATAL_SIGNALS.items() if f'Fatal Python error: {text}' in dump]:
            account.signal = named[0]
        elif code is not None and code >= 0:
            account.exit_code = code or 1
            return
        elif code is not None and -code in list(signal.Signals):
            account.signal = signal.Signals(-code).name
        else:
            account.signal = 'SIGTERM' if self.got_sigterm() and not self._board.can_stop else 'SIGKILL'
        account.exit_code = 128 + signal.Signals[account.signal]
        account.aborted_while_idle = idle and account.signal == 'SIGABRT' and 'Current thread' not in dump
        account.followed = account.signal == 'SIGTERM'  # torchrun's answer to another rank's failure
        if account.signal == 'SIGKILL' and mailbox.read(mailbox.LAUNCHER_KILLED) is not None:
            account.killed_by = 'its launcher was killed'
        elif account.signal == 'SIGKILL' and _out_of_memory_kills() > self._kills_before:
            account.killed_by = 'the host ran out of memory'
