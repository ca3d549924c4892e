"""This process's rank and node. They come from torchrun's environment variables, so no process group is needed."""

import os
import socket
from pathlib import Path


def rank() -> int:
    """Return the global rank. A process that is not distributed has no RANK, or a negative one, and is rank 0."""
    return max(0, int(os.environ.get('RANK', 0)))


def world_size() -> int:
    return int(os.environ.get('WORLD_SIZE', 1))


def is_rank_zero() -> bool:
    return rank() == 0


def is_last_rank() -> bool:
    """Return whether this is the rank that logs the metrics. In every layout it is on the last pipeline stage."""
    return rank() == world_size() - 1


def node() -> int:
    """Return the number of this process's node."""
    for variable in ('GROUP_RANK', 'NODE_RANK'):
        if variable in os.environ:
            return int(os.environ[variable])
    return rank() // int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def node_name() -> str:
    """Return a name for messages, such as `node 1 (gpu-17)`."""
    return f'node {node()} ({socket.gethostname()})'


def rank_name() -> str:
    """Return a name for messages, such as `rank 9 on node 1 (gpu-17)`."""
    return f'rank {rank()} on {node_name()}'


def process_space() -> str:
    """Return an id of this PID namespace. Processes that get the same id can look each other up by process id."""
    try:
        boot_id = Path('/proc/sys/kernel/random/boot_id').read_text().strip()
        return boot_id + os.readlink('/proc/self/ns/pid')
    except OSError:  # a system without /proc
        return socket.gethostname()
