"""Keep swift-guard's own work from changing the random numbers that a job draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard.upstream import np, torch


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch after the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
