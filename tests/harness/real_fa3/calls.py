"""Call the operator that Transformer Engine holds, in forks with different heaps. Each call's outcome is printed."""

import ctypes
import os
from importlib import import_module

import torch

# The sizes of the blocks that a fork allocates and overwrites, as a model does with memory that has been freed.
_BLOCK_SIZES = (range(24, 130, 16), range(130, 1000, 16), range(1000, 6000, 16), range(24, 6000, 16))
_BLOCKS_PER_SIZE = (1, 5, 21, 100)


def _overwrite_freed_memory(sizes, count):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for size in sizes:
        for _ in range(count):
            ctypes.memset(libc.malloc(size), 0xC0, size)


def _call(attend):
    query = torch.zeros(8, 2, 64, dtype=torch.bfloat16)
    boundaries = torch.tensor([0, 8], dtype=torch.int32)
    try:
        attend(query, query, query, boundaries, boundaries, 8, 8, causal=True)
    except Exception as error:
        return ascii(f'{type(error).__name__}: {str(error)[:120]}')
    return 'returned'


def in_forks(attend, second_import):
    """In each of 16 forks, import the second interface, overwrite freed memory, call `attend` and print the outcome."""
    for sizes in _BLOCK_SIZES:
        for count in _BLOCKS_PER_SIZE:
            child = os.fork()
            if not child:
                import_module(second_import)
                _overwrite_freed_memory(sizes, count)
                print('outcome:', _call(attend), flush=True)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            if os.WIFSIGNALED(status):
                print('outcome: signal', os.WTERMSIG(status), flush=True)
