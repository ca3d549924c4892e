"""Run functions in forks of this process, which has imported the stack once, or in new interpreters."""

import contextlib
import dis
import linecache
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

from swift_guard.cluster.children import die_with
from swift_guard.cluster.waiting import Deadline
from swift_guard.errors import SwiftGuardError
from swift_guard.preflight.checks import NotChecked
from swift_guard.upstream import T

_UPSTREAM = ('/megatron/', '/mcore_bridge/', '/swift/')


@dataclass
class Failure:
    message: str
    context: str = ''  # upstream's source lines around the error, which often name a flag that the message does not
    reached: tuple[int, ...] = ()  # the traceback's line numbers: a later error has greater ones
    index: int | None = None  # of the rank
    is_our_limit: bool = False
    lacks_a_package: bool = False

    @classmethod
    def of(cls, error: BaseException) -> 'Failure':
        trace = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in trace if _is_upstream(frame.filename)]
        around = ((frame.filename, (frame.lineno or 0) + offset) for frame in frames[-2:] for offset in range(-2, 2))
        lines = [linecache.getline(*place) for place in around]
        text = ' '.join(re.sub(r'when instantiating \w+', '', str(error)).split())[:600]
        if not text and frames:
            text = f'Upstream requires: {_statement(frames[-1]).removeprefix("assert ")}'
        elif not (isinstance(error, SwiftGuardError) or is_a_refusal(error)):
            text = f'{type(error).__name__}: {text}' + (f', in `{_statement(frames[-1])}`' if frames else '')
        reached = tuple(frame.lineno or 0 for frame in trace)
        return cls(text, ''.join(lines), reached, None, isinstance(error, NotChecked), isinstance(error, ImportError))

    def require_its_packages(self) -> None:
        """The cluster may well have what this machine lacks."""
        if self.lacks_a_package:
            raise NotChecked(f'The job needs a package that is not installed here. {self.message}')


def _statement(frame: traceback.FrameSummary) -> str:
    numbers = range(first := frame.lineno or 0, (getattr(frame, 'end_lineno', None) or first) + 1)
    return ' '.join(linecache.getline(frame.filename, number).strip() for number in numbers)[:200]


def _is_upstream(file: str) -> bool:
    return '/swift_guard/' not in file and any(package in file for package in _UPSTREAM)


def is_a_refusal(error: BaseException) -> bool:
    """Whether upstream raised it on purpose, with `raise` or `assert`."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    return _is_upstream(code.co_filename) and dis.opname[code.co_code[last.tb_lasti]] == 'RAISE_VARARGS'


def _child(work: Callable[[], object], pipe: Connection, log: Path, parent: int) -> None:
    os.setsid()
    die_with(parent)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = open(descriptor, 'w', buffering=1)  # noqa: SIM115
    multiprocessing.set_start_method('fork', force=True)
    try:
        outcome = work()
    except BaseException as error:
        traceback.print_exc()
        outcome = Failure.of(error)
    pipe.send(outcome)
    pipe.close()
    if isinstance(outcome, Failure):
        time.sleep(60)  # until it is ended: if it left first, a peer's lost connection could be taken for the cause
    os._exit(0)


def _end(process: BaseProcess) -> None:
    """With its helpers, which share its process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(cast(int, process.pid), signal.SIGKILL)
    process.kill()
    process.join()


def _outcome(pipe: Connection, process: BaseProcess) -> object:
    if pipe.poll():
        with contextlib.suppress(EOFError):
            return pipe.recv()
    process.join()
    return Failure(f'The process died with exit code {process.exitcode}. -9 usually means that memory ran out.')


@contextlib.contextmanager
def variables(environment: Mapping[str, str]) -> Iterator[None]:
    """Exactly these, for the block."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def run(
    works: Sequence[Callable[[], object]],
    log: Path,
    *,
    as_ranks: bool = False,
    seconds: float = 900,
    environments: Sequence[Mapping[str, str]] = (),
    fresh: bool = False,
    on_failure: Callable[[Failure], object] = id,
) -> list[Any]:
    """Each function's result or Failure.

    Ranks all run at once. Only the first failure among them is returned, and `on_failure` hears of it while the others
    still run. A fork cannot use an accelerator, and a `fresh` interpreter can.
    """
    context: Any = multiprocessing.get_context('spawn' if fresh else 'fork')
    deadline = Deadline(seconds)
    waiting, started, outcomes = list(enumerate(works)), [], {}
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    at_once = len(works) if as_ranks else min(8, os.cpu_count() or 1)
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                index, work = waiting.pop(0)
                pipe, theirs = context.Pipe(duplex=False)
                process: BaseProcess = context.Process(target=_child, args=(work, theirs, log, os.getpid()))
                with variables(environments[index] if environments else dict(os.environ)):
                    process.start()
                started.append(process)
                theirs.close()
                running[pipe] = index, process
            ready: list[Any] = wait(list(running), timeout=1)
            for pipe in ready or [pipe for pipe, (_, process) in running.items() if not process.is_alive()]:
                index, process = running.pop(pipe)
                outcomes[index] = outcome = _outcome(pipe, process)
                if as_ranks and isinstance(outcome, Failure):
                    outcome.index = index
                    on_failure(outcome)
                    return [outcome]
            if running and deadline.passed():
                on_failure(late := Failure(f'It had not finished after {seconds:g} s, and was ended.'))
                return [late] * len(works)
    finally:
        for process in started:
            _end(process)
    return [outcomes[index] for index in range(len(works))]


def call(work: Callable[[], T], log: Path) -> T:
    if isinstance(outcome := run([work], log)[0], Failure):
        raise (NotChecked if outcome.is_our_limit else SwiftGuardError)(outcome.message)
    return outcome


def first_failure(outcomes: Sequence[object]) -> Failure | None:
    return next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
