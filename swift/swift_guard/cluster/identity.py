"""Who this rank is, from torchrun's variables."""

import contextlib
import os
import socket
from pathlib import Path


def rank() -> int:
    return max(0, int(os.environ.get('RANK', 0)))


def world_size() -> int:
    return int(os.environ.get('WORLD_SIZE', 1))


def is_rank_zero() -> bool:
    return rank() == 0


def is_last_rank() -> bool:
    """Whether this is the rank that logs the metrics. In every layout it is on the last pipeline stage."""
    return rank() == world_size() - 1


def node() -> int:
    for variable in ('GROUP_RANK', 'NODE_RANK'):
        if variable in os.environ:
            return int(os.environ[variable])
    return rank() // int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def node_name() -> str:
    return f'node {node()} ({socket.gethostname()})'


def rank_name() -> str:
    return f'rank {rank()} on {node_name()}'


def process_space() -> str:
    """Two processes with the same value can see each other's ids."""
    with contextlib.suppress(OSError):
        return Path('/proc/sys/kernel/random/boot_id').read_text().strip() + os.readlink('/proc/self/ns/pid')
    return socket.gethostname()
