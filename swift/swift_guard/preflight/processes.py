"""Run functions in child processes, and turn their errors into short messages.

A child is normally a fork of this process, which has already imported the Megatron stack, so it starts at once. A fork
cannot use an accelerator, so a child can also be a new interpreter. Start reading at `run`.
"""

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
from typing import Any, NamedTuple, cast

from swift_guard.cluster.children import die_with
from swift_guard.cluster.waiting import Deadline
from swift_guard.errors import SwiftGuardError
from swift_guard.preflight.checks import NotChecked
from swift_guard.upstream import T

_UPSTREAM_FOLDERS = ('/megatron/', '/mcore_bridge/', '/swift/')
_MAX_MESSAGE_CHARACTERS = 600
_MAX_STATEMENT_CHARACTERS = 200
_MAX_INDEPENDENT_CHILDREN = 8  # how many children run at a time, unless they are ranks
_WAIT_AFTER_FAILURE_SECONDS = 60  # how long a failed child waits for its parent to stop it


@dataclass
class Failure:
    """Why a function failed. Unlike an exception, a Failure can always be sent to the parent process."""

    message: str
    # Upstream's source lines around the error. They often name a flag that the message does not name.
    source_context: str = ''
    # The line numbers of the traceback, outermost first. Of two runs of one function, the run that got further before
    # it failed has the greater tuple.
    line_numbers: tuple[int, ...] = ()
    rank_index: int | None = None  # which of the ranks in one call of `run` failed
    not_checked: bool = False  # whether the error was a NotChecked
    missing_package: bool = False  # whether the error was an ImportError

    @classmethod
    def from_error(cls, error: BaseException) -> 'Failure':
        """Describe an exception that has been raised."""
        frames = traceback.extract_tb(error.__traceback__)
        upstream_frames = [frame for frame in frames if _is_upstream_file(frame.filename)]
        return cls(
            message=_short_message(error, upstream_frames),
            source_context=''.join(_source_around(frame) for frame in upstream_frames[-2:]),
            line_numbers=tuple(frame.lineno or 0 for frame in frames),
            not_checked=isinstance(error, NotChecked),
            missing_package=isinstance(error, ImportError),
        )

    def raise_if_package_is_missing(self) -> None:
        """Raise NotChecked if an import failed. That is no fault of the job, as the cluster may have the package."""
        if self.missing_package:
            raise NotChecked(f'The job needs a package that is not installed on this machine. {self.message}')


def _short_message(error: BaseException, upstream_frames: list[traceback.FrameSummary]) -> str:
    """Return the error's message on one line. Add its type and its statement where the message alone is unclear."""
    # Megatron appends these words once for each module that encloses the one that failed.
    message = re.sub(r'when instantiating \w+', '', str(error))
    message = ' '.join(message.split())[:_MAX_MESSAGE_CHARACTERS]

    if not message and upstream_frames:  # typically an `assert` without a message
        condition = _statement(upstream_frames[-1]).removeprefix('assert ')
        return f'ms-swift or Megatron requires this condition, which does not hold: {condition}'
    if isinstance(error, SwiftGuardError) or is_upstream_refusal(error):
        return message
    if upstream_frames:
        return f'{type(error).__name__}: {message}, in `{_statement(upstream_frames[-1])}`'
    return f'{type(error).__name__}: {message}'


def _source_around(frame: traceback.FrameSummary) -> str:
    """Return the frame's source line, with the two lines before it and the line after it."""
    line_number = frame.lineno or 0
    return ''.join(linecache.getline(frame.filename, number) for number in range(line_number - 2, line_number + 2))


def _statement(frame: traceback.FrameSummary) -> str:
    """Return the source of the frame's statement on one line."""
    first_line = frame.lineno or 0
    last_line = getattr(frame, 'end_lineno', None) or first_line  # Python 3.10 has no `end_lineno`
    lines = [linecache.getline(frame.filename, number).strip() for number in range(first_line, last_line + 1)]
    return ' '.join(lines)[:_MAX_STATEMENT_CHARACTERS]


def _is_upstream_file(path: str) -> bool:
    return '/swift_guard/' not in path and any(folder in path for folder in _UPSTREAM_FOLDERS)


def is_upstream_refusal(error: BaseException) -> bool:
    """Return whether upstream raised this error on purpose, with `raise` or `assert`."""
    innermost = error.__traceback__
    if innermost is None:
        return False
    while innermost.tb_next:
        innermost = innermost.tb_next

    code = innermost.tb_frame.f_code
    if not _is_upstream_file(code.co_filename):
        return False
    # Both `raise` and a failing `assert` end in this bytecode instruction.
    return dis.opname[code.co_code[innermost.tb_lasti]] == 'RAISE_VARARGS'


@contextlib.contextmanager
def replaced_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Give this process exactly these environment variables for the length of the block."""
    previous = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous)


def _child_main(function: Callable[[], object], pipe: Connection, log: Path, parent_pid: int) -> None:
    """Run `function` with all output sent to `log`, and send its result or its Failure to the parent."""
    os.setsid()  # a process group of its own, so that the parent can stop the child's helpers too
    die_with(parent_pid)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = open(descriptor, 'w', buffering=1)  # noqa: SIM115
    multiprocessing.set_start_method('fork', force=True)

    try:
        outcome = function()
    except BaseException as error:
        traceback.print_exc()
        outcome = Failure.from_error(error)
    pipe.send(outcome)
    pipe.close()

    if isinstance(outcome, Failure):
        # If this rank exited now, its peers would fail with a lost connection, which could be reported as the cause.
        time.sleep(_WAIT_AFTER_FAILURE_SECONDS)
    os._exit(0)


class _Child(NamedTuple):
    position: int  # of its function among those given to `run`
    process: BaseProcess
    pipe: Connection  # the end from which its outcome is read


def _start_child(
    position: int, function: Callable[[], object], log: Path, environment: Mapping[str, str], start_method: str
) -> _Child:
    """Start a child process that runs `function` with exactly these environment variables."""
    context: Any = multiprocessing.get_context(start_method)
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_child_main, args=(function, writer, log, os.getpid()))
    with replaced_environment(environment):
        process.start()
    writer.close()
    return _Child(position, process, reader)


def _finished_children(running: list[_Child]) -> list[_Child]:
    """Wait for up to a second, and return the children that have sent their outcome or have died."""
    child_by_pipe: dict[Any, _Child] = {child.pipe: child for child in running}
    ready_pipes = wait(list(child_by_pipe), timeout=1)
    if ready_pipes:
        return [child_by_pipe[pipe] for pipe in ready_pipes]
    # The pipe of a dead child stays open, and so is never ready, while one of the child's helpers is alive.
    return [child for child in running if not child.process.is_alive()]


def _read_outcome(child: _Child) -> object:
    """Return what a finished child has sent, or a Failure if it died before it could send anything."""
    if child.pipe.poll():
        with contextlib.suppress(EOFError):
            return child.pipe.recv()
    child.process.join()
    return Failure(
        f'The process died with exit code {child.process.exitcode}. '
        'Exit code -9 usually means that the machine ran out of memory.'
    )


def _stop(process: BaseProcess) -> None:
    """Kill a child, and the helper processes that share its process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(cast(int, process.pid), signal.SIGKILL)
    process.kill()
    process.join()


def run(
    functions: Sequence[Callable[[], object]],
    log: Path,
    *,
    as_ranks: bool = False,
    timeout_seconds: float = 900,
    environments: Sequence[Mapping[str, str]] = (),
    start_method: str = 'fork',
    on_failure: Callable[[Failure], object] | None = None,
) -> list[Any]:
    """Run each function in a child process of its own, and return each function's result or Failure.

    Args:
        functions: What to run. With the start method `spawn`, they must be picklable.
        log: The file that gets the output of all children.
        as_ranks: Whether the functions depend on each other. They then all run at once, and the first failure stops
            the others. The list that is returned then holds only that Failure.
        timeout_seconds: The limit for all functions together. After it, every outcome is a Failure.
        environments: The complete environment of each child. By default they get the environment of this process.
        start_method: `fork`, or `spawn` for children that use an accelerator.
        on_failure: Called with a rank's failure or a timeout, while the other children are still running.
    """
    deadline = Deadline(timeout_seconds)
    max_running = len(functions)
    if not as_ranks:
        max_running = min(_MAX_INDEPENDENT_CHILDREN, os.cpu_count() or 1)

    pending = list(enumerate(functions))
    running: list[_Child] = []
    started: list[BaseProcess] = []
    outcomes = {}
    try:
        while pending or running:
            while pending and len(running) < max_running:
                position, function = pending.pop(0)
                environment = environments[position] if environments else dict(os.environ)
                child = _start_child(position, function, log, environment, start_method)
                started.append(child.process)
                running.append(child)

            for child in _finished_children(running):
                running.remove(child)
                outcome = _read_outcome(child)
                outcomes[child.position] = outcome
                if as_ranks and isinstance(outcome, Failure):
                    outcome.rank_index = child.position
                    if on_failure:
                        on_failure(outcome)
                    return [outcome]

            if running and deadline.passed():
                timeout = Failure(f'The run did not finish within {timeout_seconds:g} s, and was stopped.')
                if on_failure:
                    on_failure(timeout)
                return [timeout] * len(functions)
    finally:
        for process in started:
            _stop(process)
    return [outcomes[position] for position in range(len(functions))]


def call_in_fork(function: Callable[[], T], log: Path) -> T:
    """Run one function in a fork, and return its result. If it fails, raise its message in this process."""
    outcome = run([function], log)[0]
    if not isinstance(outcome, Failure):
        return outcome
    if outcome.not_checked:
        raise NotChecked(outcome.message)
    raise SwiftGuardError(outcome.message)


def first_failure(outcomes: Sequence[object]) -> Failure | None:
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            return outcome
    return None
