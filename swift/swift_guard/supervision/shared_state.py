"""Memory that a rank shares with its watchdog. Writing to it costs no system call, and outlasts a crash."""

import ctypes
import mmap

_TEXTS = {'phase': 32, 'output_dir': 4096, 'error': 1 << 15, 'last_seen': 1 << 16, 'collective': 256, 'batch': 1 << 15}


class SharedState(ctypes.Structure):
    _fields_ = [
        # Written by the rank.
        ('beats', ctypes.c_int64),
        ('step', ctypes.c_int64),
        ('compiling', ctypes.c_bool),
        ('blind', ctypes.c_bool),  # the rank no longer reports its beats and phases
        ('raised', ctypes.c_bool),
        ('followed', ctypes.c_bool),
        ('exit_code', ctypes.c_int32),
        ('left', ctypes.c_bool),
        ('exiting', ctypes.c_bool),
        ('can_stop', ctypes.c_bool),
        ('terminated', ctypes.c_bool),
        ('own_handler', ctypes.c_bool),
        ('passed', ctypes.c_int64),
        ('waiting_at', ctypes.c_int64),
        # Written by the watchdog.
        ('hold', ctypes.c_bool),
        ('stop_at', ctypes.c_int64),
        ('collective_wanted', ctypes.c_bool),
        ('released', ctypes.c_bool),
        *((name, ctypes.c_char * size) for name, size in _TEXTS.items()),
    ]

    @classmethod
    def shared(cls) -> 'SharedState':
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def write(self, name: str, text: str) -> None:
        """Too long a text loses its beginning."""
        setattr(self, name, text.replace('\0', '').encode(errors='backslashreplace')[1 - _TEXTS[name] :])

    def read(self, name: str) -> str:
        return getattr(self, name).decode(errors='replace')
