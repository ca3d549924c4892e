"""Parse and format Python stacks in faulthandler's format, and remove swift-guard's wrapper frames from them."""

import itertools
import os
import re
import sysconfig
from collections.abc import Callable, Iterable
from types import TracebackType

from swift_guard.upstream import T

# The file, the line and the function. This is a plain tuple, because frames pass through JSON and come back as lists.
Frame = tuple[str, int, str]
Stack = list[Frame]  # the innermost frame comes first

_FRAME_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

# The following paths must be updated when a file or folder moves.
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PATCH_ENGINE_FOLDER = _PACKAGE_FOLDER + 'patching'
# The files that wrap upstream: the patch engine, the two features that observe every step, and each patch or hook.
_WRAPPER_FILE = re.compile(re.escape(_PACKAGE_FOLDER) + r'(patching/|telemetry/|supervision/|\w+/(patch|hook)_)')
_STANDARD_LIBRARY_FOLDER = sysconfig.get_path('stdlib')
_AUTOGRAD_FILE = 'torch/autograd/function.py'


def parse(text: str) -> Stack:
    """Parse one thread's stack, and leave out swift-guard's wrapper frames."""
    frames = [(file, int(line), function) for file, line, function in _FRAME_LINE.findall(text)]
    return _without_wrappers(frames, file_of=lambda frame: frame[0])


def as_text(stack: Stack) -> str:
    """Format a stack as faulthandler does."""
    return ''.join(f'  File "{file}", line {line} in {function}\n' for file, line, function in stack)


def describe_location(stack: Stack) -> str:
    """Return a text such as `load_image() (vision_utils.py:131)`, for the innermost frame that is informative.

    A frame in the standard library, such as `wait()`, says little, so it is used only if there is no other frame.
    """
    if not stack:
        return 'an unknown place'
    informative_frames = [frame for frame in stack if not _is_standard_library(frame[0])]
    file, line, function = (informative_frames or stack)[0]
    return f'{function}() ({os.path.basename(file)}:{line})'


def _is_standard_library(file: str) -> bool:
    # The site-packages folder can be inside the standard library's folder.
    return file.startswith(_STANDARD_LIBRARY_FOLDER) and 'site-packages' not in file


def with_backward_thread(main_stack: Stack, all_stacks: Iterable[Stack]) -> Stack:
    """Return the main thread's stack, continued by the stack of the thread that runs the backward pass, if any.

    On an accelerator, autograd runs the backward pass in its own thread while the main thread only waits.
    """
    for stack in all_stacks:
        if not stack:
            continue
        outermost_file, _, _ = stack[-1]
        if outermost_file.endswith(_AUTOGRAD_FILE):
            return stack + main_stack
    return main_stack


def drop_wrapper_frames(error: BaseException) -> None:
    """Remove swift-guard's wrapper frames from the tracebacks of this exception and of the exceptions chained to it.

    The tracebacks are changed in place, so Python's own report of the exception is shorter too.
    """
    errors = [error]
    for current in errors:  # the list grows during the loop
        current.__traceback__ = _shorten_traceback(current.__traceback__)
        for chained in (current.__cause__, current.__context__):
            if chained and not any(chained is known for known in errors):
                errors.append(chained)


def _shorten_traceback(traceback: TracebackType | None) -> TracebackType | None:
    """Unlink the wrapper frames from a traceback, and return the traceback's new first entry."""
    entries = []  # outermost first, as Python links them
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    if not entries:
        return None

    remaining = _without_wrappers(entries[::-1], file_of=lambda entry: entry.tb_frame.f_code.co_filename)
    if not remaining:
        remaining = [entries[-1]]

    # Link the remaining entries again, from the innermost outwards.
    remaining[0].tb_next = None
    for inner, outer in itertools.pairwise(remaining):
        outer.tb_next = inner
    first_entry = remaining[-1]

    # An enclosing `with` statement still holds the old first entry, and raises the exception again with it. So the
    # removed entries at the start must lead to the shortened traceback too.
    for entry in entries[: entries.index(first_entry)]:
        entry.tb_next = first_entry
    return first_entry


def _without_wrappers(innermost_first: list[T], file_of: Callable[[T], str]) -> list[T]:
    """Remove the frames of swift-guard that only pass a call on to upstream.

    If the rank stopped or raised inside a wrapper, those innermost frames are the cause, and they stay. The frames of
    the patch engine never stay.
    """
    remaining = []
    is_innermost_run = True  # no frame outside the wrappers has been seen yet
    for frame in innermost_first:
        file = file_of(frame)
        if not _WRAPPER_FILE.match(file):
            is_innermost_run = False
            remaining.append(frame)
        elif is_innermost_run and not file.startswith(_PATCH_ENGINE_FOLDER):
            remaining.append(frame)
    return remaining
