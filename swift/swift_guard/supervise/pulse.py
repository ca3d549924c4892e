"""A thread in each rank that sees what the watchdog cannot see from outside."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator

from swift_guard.supervise import flight_recorder, stacks
from swift_guard.supervise.board import Board

SECONDS = 0.5
_COMPILERS = re.compile(
    r'/(torch/_dynamo/(convert_frame|output_graph)|torch/_inductor/(compile_fx|async_compile|codecache)'
    r'|torch/utils/cpp_extension|triton/(compiler|runtime/autotuner)|tilelang/(engine|autotuner))'
)


def _stack_of(thread: int) -> stacks.Stack:
    stack: stacks.Stack = []
    frame = sys._current_frames().get(thread)
    while frame and len(stack) < 100:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def _progress_bars() -> list[float]:
    from tqdm import tqdm

    return sorted(bar.n for bar in list(getattr(tqdm, '_instances', ())))


def _beat(board: Board, main_thread: int, done: threading.Event) -> None:
    bars: list[float] = []
    while not done.wait(SECONDS):
        with contextlib.suppress(Exception):  # other threads change what this one reads
            stack = _stack_of(main_thread)
            board.write('last_seen', stacks.as_text(stack))
            board.compiling = any(_COMPILERS.search(file) for file, _, _ in stack)
            if board.collective_wanted:
                board.write('collective', flight_recorder.pending_collective())
                board.collective_wanted = False
            if bars != (bars := _progress_bars()):
                board.beats += 1


@contextlib.contextmanager
def running(board: Board) -> Iterator[None]:
    done = threading.Event()
    threading.Thread(target=_beat, args=(board, threading.get_ident(), done), name='swift-guard', daemon=True).start()
    try:
        yield
    finally:
        done.set()
