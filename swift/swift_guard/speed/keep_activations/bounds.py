"""Bound the memory of a new micro-batch from above, given the memory of earlier micro-batches.

Memory is a sum of terms, and each term is proportional to one size of the micro-batch, such as its tokens or the
squares of its lengths. The factors are unknown. But if no size has grown more than r times, then the sum has not
either. So every measurement gives an upper bound, and the lowest is used. No layer or kernel needs a formula.
"""

import math
from collections.abc import Sequence

from swift_guard.upstream import Array, np

# For small terms that follow none of the sizes, such as the statistics of an attention kernel and alignment.
_SLACK = 1.02
_TIGHT_RATIO = 1.1  # a bound that is known to be within this factor of the truth needs no further measurement
_MAX_MEASUREMENTS = 256  # the oldest are forgotten, so that a prediction stays fast


class UpperBound:
    """The measurements of one quantity. All calls must pass the same kinds of sizes, which must be positive."""

    def __init__(self) -> None:
        self._sizes: list[Sequence[float]] = []
        self._bytes: list[float] = []
        self._size_table: Array = np.empty((0, 0))  # [measurements, sizes]
        self._byte_table: Array = np.empty(0)

    def add(self, sizes: Sequence[float], measured_bytes: float) -> None:
        """Record a measurement."""
        self._sizes = [*self._sizes, sizes][-_MAX_MEASUREMENTS:]
        self._bytes = [*self._bytes, max(0, measured_bytes)][-_MAX_MEASUREMENTS:]
        self._size_table = np.array(self._sizes, float)
        self._byte_table = np.array(self._bytes, float)

    def at(self, sizes: Sequence[float]) -> float:
        """Return the most bytes that these sizes can need. Before the first measurement, that is infinite."""
        if not self._sizes:
            return math.inf
        growth, _ = self._ratios(sizes)
        return _SLACK * float((self._byte_table * growth).min())

    def is_tight_at(self, sizes: Sequence[float]) -> bool:
        """Return whether a micro-batch of nearly these sizes has been measured."""
        if not self._sizes:
            return False
        growth, shrinkage = self._ratios(sizes)
        return bool((growth / shrinkage).min() <= _TIGHT_RATIO)

    def _ratios(self, sizes: Sequence[float]) -> tuple[Array, Array]:
        """Return, for each measurement, the largest and the smallest ratio of a new size to the measured size."""
        ratios = np.array(sizes, float) / self._size_table
        # Some memory, such as a converted copy of a weight, is the same for every micro-batch. Its ratio is 1.
        return ratios.max(axis=1, initial=1.0), ratios.min(axis=1, initial=1.0)
