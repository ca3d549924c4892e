"""A thread in each rank that records what the watchdog cannot see from outside the process.

Twice per second, the thread writes the rank's stack to the shared memory. That stack is all that is known about a rank
after SIGKILL. The thread also notices compilers and progress bars, and reads the flight recorder on request.

The thread holds the GIL while it reads the other threads' frames, so it cannot crash the rank as faulthandler can.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from swift_guard.cluster.progress import describe_progress_bars
from swift_guard.patching.temporary import gc_paused
from swift_guard.supervision import flight_recorder, stacks
from swift_guard.supervision.shared_state import SharedState

INTERVAL_SECONDS = 0.5
MAX_FRAMES = 100

# A thread with one of these paths in its stack is compiling a kernel, which can take minutes.
_COMPILER_PATHS = (
    '/torch/_dynamo/convert_frame',
    '/torch/_dynamo/output_graph',
    '/torch/_inductor/compile_fx',
    '/torch/_inductor/async_compile',
    '/torch/_inductor/codecache',
    '/torch/utils/cpp_extension',
    '/triton/compiler',
    '/triton/runtime/autotuner',
    '/tilelang/engine',
    '/tilelang/autotuner',
    '/cutlass/',
)
_COMPILER_FILE = re.compile('|'.join(_COMPILER_PATHS))


@contextlib.contextmanager
def running(shared: SharedState, on_sample: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Run the sampler thread during the block. Call this in the main thread. `on_sample` runs before each sample."""
    finished = threading.Event()
    main_thread_id = threading.get_ident()

    def sample_until_finished() -> None:
        """Record the rank's stack at regular intervals, and count each change of a progress bar as progress."""
        previous_bars: list[str] = []
        while not finished.wait(INTERVAL_SECONDS):
            # Other threads change what this thread reads, so a sample can fail. The next one will do.
            with contextlib.suppress(Exception):
                on_sample()
                _record_stack_and_collective(shared, main_thread_id)

                bars = describe_progress_bars()
                if bars != previous_bars:
                    previous_bars = bars
                    shared.progress_count += 1

    threading.Thread(target=sample_until_finished, name='swift-guard', daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _record_stack_and_collective(shared: SharedState, main_thread_id: int) -> None:
    """Write the rank's stack to the shared memory, and its pending collective if the watchdog has asked for that."""
    # Read the request before taking the stacks. When the watchdog gets its answer, the stack is then never older than
    # its request.
    collective_requested = shared.collective_requested
    stacks_by_thread = _take_stacks()

    main_stack = stacks_by_thread.get(main_thread_id, [])
    shared.write('last_stack', stacks.as_text(stacks.with_backward_thread(main_stack, stacks_by_thread.values())))
    shared.compiling = _is_compiling(stacks_by_thread)

    if collective_requested:
        try:
            shared.write('collective', flight_recorder.pending_collective())
        finally:
            shared.collective_requested = False


def _is_compiling(stacks_by_thread: dict[int, stacks.Stack]) -> bool:
    files: set[str] = set()
    for stack in stacks_by_thread.values():
        files.update(file for file, _, _ in stack)
    return any(_COMPILER_FILE.search(file) for file in files)


def _take_stacks() -> dict[int, stacks.Stack]:
    """Return the stack of every other thread, by thread id."""
    # A garbage collection inside `sys._current_frames` can deadlock: https://github.com/python/cpython/issues/106883
    with gc_paused():
        sampler_thread_id = threading.get_ident()
        return {
            thread_id: _stack_from(frame)
            for thread_id, frame in sys._current_frames().items()
            if thread_id != sampler_thread_id
        }


def _stack_from(frame: FrameType | None) -> stacks.Stack:
    stack: stacks.Stack = []
    while frame and len(stack) < MAX_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack
