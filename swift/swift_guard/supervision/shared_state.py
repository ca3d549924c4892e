"""The memory that a rank shares with its watchdog process.

A write to this memory needs no system call, so the rank can afford one for each micro-batch. The watchdog can still
read the memory when the rank holds the GIL, is suspended or has crashed.

There is no lock, because a dead rank would never release it. Where the order of two writes matters, the code that
makes them says so.
"""

import ctypes
import mmap

# The size of each text field in bytes, including the NUL that ends the text. The rank writes these fields.
_TEXT_FIELD_BYTES = {
    'phase': 32,  # one of the names in run/phases.py
    'output_dir': 4096,
    'error': 32 << 10,  # the first exception: a headline, and then the traceback
    'last_stack': 64 << 10,  # the newest stack from stack_sampler.py
    'collective': 256,  # the answer to `collective_requested`
    'batch': 32 << 10,  # the current step's micro-batches, one per line
    'kept_activations': 1024,  # JSON from run/kept_activations.py, if the job keeps activations
}


class SharedState(ctypes.Structure):
    """The fields of the shared memory. Use `read` and `write` for the text fields."""

    _fields_ = [
        # The rank's progress.
        ('progress_count', ctypes.c_int64),  # goes up with each micro-batch, phase and change of a progress bar
        ('step', ctypes.c_int64),  # the current step, counted from 1
        ('compiling', ctypes.c_bool),  # some thread is inside a kernel compiler
        ('progress_unknown', ctypes.c_bool),  # the rank no longer updates its progress and its phase
        # The rank's first exception.
        ('raised', ctypes.c_bool),
        ('followed', ctypes.c_bool),  # the exception was only a consequence of another rank's failure
        ('exit_code', ctypes.c_int32),
        # The rank's exit.
        ('run_ended', ctypes.c_bool),  # the rank has left `rank_monitor.watched`
        ('interpreter_exiting', ctypes.c_bool),  # Python has begun to shut down
        # The rank's handling of SIGTERM. stopping.py explains the two step numbers.
        ('catches_sigterm', ctypes.c_bool),  # the rank is training, and would save before it stops
        ('sigterm_handled', ctypes.c_bool),  # swift-guard's handler has run
        ('job_handles_sigterm', ctypes.c_bool),  # the job has replaced that handler with its own
        ('finished_step', ctypes.c_int64),
        ('paused_at_step', ctypes.c_int64),
        # The watchdog sets the remaining fields.
        ('pause_requested', ctypes.c_bool),  # the rank must wait after its step until `stop_step` is known
        ('stop_step', ctypes.c_int64),  # the step after which all ranks save and stop, or 0
        ('collective_requested', ctypes.c_bool),  # the rank clears this once it has written `collective`
        ('watchdog_done', ctypes.c_bool),  # the watchdog no longer needs the store, so the rank may exit
        *((name, ctypes.c_char * size) for name, size in _TEXT_FIELD_BYTES.items()),
    ]

    @classmethod
    def allocate(cls) -> 'SharedState':
        """Return a zeroed instance in memory that stays shared after a fork."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def write(self, name: str, text: str) -> None:
        """Set a text field. If the text is too long, its end is kept."""
        data = text.replace('\0', '').encode(errors='backslashreplace')
        max_length = _TEXT_FIELD_BYTES[name] - 1
        setattr(self, name, data[-max_length:])

    def read(self, name: str) -> str:
        """Return a text field."""
        return getattr(self, name).decode(errors='replace')
