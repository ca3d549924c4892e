"""Python stacks as faulthandler writes them, which it can do while another thread holds the GIL."""

import contextlib
import faulthandler
import os
import re
import signal
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

Frame = tuple[str, int, str]  # file, line, function
Stack = list[Frame]  # innermost first

DUMP = signal.SIGRTMIN + 3 if hasattr(signal, 'SIGRTMIN') else signal.SIGUSR2  # schedulers and profilers leave it alone
MAX_BYTES = 1 << 20
_THREAD = re.compile(r'^(Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)', re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STANDARD_LIBRARY = sysconfig.get_path('stdlib')


def frames(text: str) -> Stack:
    return [(file, int(line), function) for file, line, function in _FRAME.findall(text)]


def as_text(stack: Stack) -> str:
    return ''.join(f'  File "{file}", line {line} in {function}\n' for file, line, function in stack)


def place(stack: Stack) -> str:
    """The innermost frame that says what the program was doing."""
    telling = [frame for frame in stack if 'site-packages' in frame[0] or not frame[0].startswith(_STANDARD_LIBRARY)]
    for file, line, function in telling or stack:
        return f'{function}() ({os.path.basename(file)}:{line})'
    return 'an unknown place'


class Dumps:
    """Files that a rank's signal handlers write and its watchdog reads."""

    def __init__(self) -> None:
        self.fatal, self.requested, self.terminated = (tempfile.TemporaryFile('a+b') for _ in range(3))  # noqa: SIM115
        self.files = (self.fatal, self.requested, self.terminated)
        self._main_thread = threading.get_ident()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        was_enabled = faulthandler.is_enabled()
        faulthandler.enable(self.fatal)
        faulthandler.register(DUMP, self.requested)
        self.note_sigterm()
        try:
            yield
        finally:
            self.uninstall(was_enabled)

    def note_sigterm(self) -> None:
        """A handler in Python would not run while the rank waits in a collective."""
        faulthandler.register(signal.SIGTERM, self.terminated, all_threads=False, chain=True)

    def uninstall(self, to_stderr: bool) -> None:
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.unregister(DUMP)
        signal.signal(DUMP, signal.SIG_IGN)  # a late request must not kill the rank
        faulthandler.disable()
        if to_stderr:
            faulthandler.enable(2)

    @staticmethod
    def read(file: IO[bytes]) -> str:
        return os.pread(file.fileno(), MAX_BYTES, 0).decode(errors='replace')

    def working_stack(self, dump: str) -> Stack:
        threads = [(kind, int(ident, 16), frames(body)) for kind, ident, body in _THREAD.findall(dump)]
        if 'Fatal Python error' in dump and (
            crashed := [s for kind, _, s in threads if kind == 'Current thread' and s]
        ):
            return crashed[0]
        main = next((stack for _, ident, stack in threads if ident == self._main_thread), [])
        # On an accelerator the backward pass runs in a thread of its own.
        backward = (s for _, _, s in threads if s and s[-1][0].endswith('torch/autograd/function.py'))
        return next(backward, []) + main
