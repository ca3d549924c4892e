"""Python stacks, in the text that faulthandler writes."""

import faulthandler
import fcntl
import os
import re
import signal
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable
from typing import IO

from swift_guard.upstream import T

Frame = tuple[str, int, str]  # file, line, function
Stack = list[Frame]  # innermost first

DUMP = signal.SIGRTMIN + 3 if hasattr(signal, 'SIGRTMIN') else signal.SIGUSR2  # schedulers and profilers leave it alone
MAX_BYTES = 1 << 20
_THREAD = re.compile(r'^(Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)', re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENGINE = _PACKAGE + 'patching'
# Our files that wrap upstream: the engine, the two features that watch every step, and each patch.
_WRAPPERS = re.compile(re.escape(_PACKAGE) + r'(patching/|telemetry/|supervision/|\w+/(patch|hook)_)')
_STANDARD_LIBRARY = sysconfig.get_path('stdlib')


def _telling(innermost_first: list[T], file_of: Callable[[T], str]) -> list[T]:
    """Without our frames that only pass a call on. Those in which the rank stopped or raised stay."""
    ours = [bool(_WRAPPERS.match(file_of(frame))) for frame in innermost_first]
    inner = ours.index(False) if False in ours else len(ours)
    kept = [frame for frame in innermost_first[:inner] if not file_of(frame).startswith(_ENGINE)]
    return kept + [frame for frame, own in zip(innermost_first[inner:], ours[inner:], strict=True) if not own]


def frames(text: str) -> Stack:
    found = [(file, int(line), function) for file, line, function in _FRAME.findall(text)]
    return _telling(found, lambda frame: frame[0])


def drop_our_wrappers(error: BaseException) -> None:
    """From its traceback and those of its causes, in place, so that Python's own report lacks them too."""
    errors = [error]
    for each in errors:
        links = [each.__traceback__] if each.__traceback__ else []
        while links and links[-1].tb_next:
            links.append(links[-1].tb_next)
        kept, after = _telling(links[::-1], lambda link: link.tb_frame.f_code.co_filename) or links[-1:], None
        for link in kept:
            link.tb_next, after = after, link
        for link in links[: links.index(after) if after else 0]:  # whoever holds one of these raises from it again
            link.tb_next = after
        each.__traceback__ = after
        errors += [
            cause for cause in (each.__cause__, each.__context__) if cause and all(cause is not e for e in errors)
        ]


def as_text(stack: Stack) -> str:
    return ''.join(f'  File "{file}", line {line} in {function}\n' for file, line, function in stack)


def place(stack: Stack) -> str:
    """The innermost frame that says what the program was doing."""
    telling = [frame for frame in stack if 'site-packages' in frame[0] or not frame[0].startswith(_STANDARD_LIBRARY)]
    for file, line, function in telling or stack:
        return f'{function}() ({os.path.basename(file)}:{line})'
    return 'an unknown place'


def working(main: Stack, others: Iterable[Stack]) -> Stack:
    """On an accelerator the backward pass runs in a thread of its own."""
    return next((stack for stack in others if stack and stack[-1][0].endswith('torch/autograd/function.py')), []) + main


def _file_in_memory() -> IO[bytes]:
    if not hasattr(os, 'memfd_create'):  # macOS
        return tempfile.TemporaryFile('a+b')
    descriptor = os.memfd_create('swift-guard')
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, 'a+b', buffering=0)


def _pipe() -> list[IO[bytes]]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return [open(end, mode, buffering=0) for end, mode in zip(ends, ('rb', 'wb'), strict=True)]


def _unregister(number: int) -> None:
    """faulthandler would put back the handler that it found, over one that the job has set since."""
    handler = signal.getsignal(number)
    faulthandler.unregister(number)
    if handler not in (None, signal.SIG_DFL):
        signal.signal(number, handler)


class Dumps:
    """What a rank's signal handlers write and its watchdog reads. None of it needs a disk.

    faulthandler needs no GIL, and can crash a process whose threads are running. Only a rank that is ending meets it.
    """

    def __init__(self) -> None:
        self.fatal, self.requested = _file_in_memory(), _file_in_memory()
        self._signals, self.signalled = _pipe()
        self.files = (self.fatal, self.requested, self._signals, self.signalled)
        self._main_thread, self._was_enabled = threading.get_ident(), faulthandler.is_enabled()

    def install(self) -> None:
        faulthandler.enable(self.fatal)
        faulthandler.register(DUMP, self.requested)
        self.note_a_fatal_sigterm()

    def note_a_fatal_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, self.signalled, all_threads=False, chain=True)

    def leave_sigterm_alone(self) -> None:
        _unregister(signal.SIGTERM)

    def uninstall(self) -> None:
        self.leave_sigterm_alone()
        _unregister(DUMP)
        faulthandler.disable()
        if self._was_enabled:
            faulthandler.enable(2)
        for file in self.files:
            file.close()

    def sigterm_came(self) -> bool:
        """Since the last call. Python writes a signal's number there, and faulthandler a stack."""
        written = self._signals.read(1 << 16) or b''
        return signal.SIGTERM in written or b'Stack' in written

    @staticmethod
    def read(file: IO[bytes]) -> str:
        return os.pread(file.fileno(), MAX_BYTES, 0).decode(errors='replace')

    def working_stack(self, dump: str) -> Stack:
        threads = [(kind, int(ident, 16), frames(body)) for kind, ident, body in _THREAD.findall(dump)]
        crashed = [s for kind, _, s in threads if kind == 'Current thread' and s]
        if 'Fatal Python error' in dump and crashed:
            return crashed[0]
        main = next((stack for _, ident, stack in threads if ident == self._main_thread), [])
        return working(main, (stack for _, _, stack in threads))
