"""A thread in each rank that sees what the watchdog cannot see from outside. It holds the GIL, so looking is safe."""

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

SECONDS = 0.5
MAX_FRAMES = 100
_COMPILERS = re.compile(
    r'/(torch/_dynamo/(convert_frame|output_graph)|torch/_inductor/(compile_fx|async_compile|codecache)'
    r'|torch/utils/cpp_extension|triton/(compiler|runtime/autotuner)|tilelang/(engine|autotuner)|cutlass/)'
)


def _stack_from(frame: FrameType | None) -> stacks.Stack:
    stack: stacks.Stack = []
    while frame and len(stack) < MAX_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def _stacks() -> dict[int, stacks.Stack]:
    """With collection off: https://github.com/python/cpython/issues/106883 is a deadlock in this call."""
    with gc_paused():
        own = threading.get_ident()
        return {thread: _stack_from(frame) for thread, frame in sys._current_frames().items() if thread != own}


def _beat(shared: SharedState, main_thread: int, done: threading.Event, check: Callable[[], None]) -> None:
    bars: list[str] = []
    while not done.wait(SECONDS):
        with contextlib.suppress(Exception):  # other threads change what this one reads
            check()
            asked, threads = shared.collective_wanted, _stacks()
            shared.write('last_seen', stacks.as_text(stacks.working(threads.get(main_thread, []), threads.values())))
            files = {file for stack in threads.values() for file, _, _ in stack}
            shared.compiling = any(map(_COMPILERS.search, files))
            if asked:
                try:
                    shared.write('collective', flight_recorder.pending_collective())
                finally:
                    shared.collective_wanted = False
            if bars != (bars := describe_progress_bars()):
                shared.beats += 1


@contextlib.contextmanager
def running(shared: SharedState, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    done = threading.Event()
    arguments = (shared, threading.get_ident(), done, check)
    threading.Thread(target=_beat, args=arguments, name='swift-guard', daemon=True).start()
    try:
        yield
    finally:
        done.set()
