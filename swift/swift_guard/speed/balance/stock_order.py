"""The rows that stock gives every data-parallel rank in each step, asked of upstream's own sampler."""

import copy
import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from swift_guard.upstream import Array, np


class StockOrder:
    """A round is one micro-batch on every rank: [rank, row]. Rounds are counted from the start of the training."""

    def __init__(self, sampler: Any, rounds_a_step: int) -> None:
        self._sampler, self._rounds_a_step = sampler, rounds_a_step
        self._ranks, self._size = sampler.data_parallel_size, sampler.micro_batch_size
        self._rounds_an_epoch = sampler.total_samples // (self._ranks * self._size)
        self._epoch = lru_cache(maxsize=3)(self._draw)

    def _rows(self, epoch: int, **as_if: int) -> Iterator[int]:
        sampler = copy.copy(self._sampler)
        consumed = epoch * self._rounds_an_epoch * self._ranks * self._size
        vars(sampler).update(as_if, epoch=epoch, consumed_samples=consumed)
        return itertools.chain.from_iterable(sampler)

    def _draw(self, epoch: int) -> Array:
        """With a last round of the rows that are left over, filled with -1."""
        ranks, size, rounds = self._ranks, self._size, self._rounds_an_epoch
        rows = np.full(((rounds + 1) * size, ranks), -1)
        if self._sampler.shuffle and self._sampler.data_sharding:
            for rank in range(ranks):
                rows[:-size, rank] = np.fromiter(self._rows(epoch, data_parallel_rank=rank), int)
        else:  # each rank takes every n-th row of one order, which is drawn once for all of them
            at_once = 1 if self._sampler.group_by_length else size  # that order has the rows that fill none too
            drawn = self._rows(epoch, data_parallel_rank=0, data_parallel_size=1, micro_batch_size=at_once)
            order = np.fromiter(drawn, int)
            rows.ravel()[: len(order)] = order
        return rows.reshape(rounds + 1, size, ranks).transpose(0, 2, 1)

    def _round(self, number: int) -> Array:
        epoch, within = divmod(number, self._rounds_an_epoch)
        if within or not epoch or (self._rounds_an_epoch == 1 and epoch % 2 == 0):
            return self._epoch(epoch)[within]
        # A rank whose leftover rows fill a micro-batch runs it, in place of its first one of the next epoch.
        # If that epoch has no other, the rank passes over it, and over what it leaves.
        leftover = self._epoch(epoch - 1)[-1]
        return np.where((leftover >= 0).all(1, keepdims=True), leftover, self._epoch(epoch)[0])

    def step(self, first_round: int) -> Array:
        return np.stack([self._round(first_round + each) for each in range(self._rounds_a_step)])

    def first_steps(self, count: int) -> Array:
        """No more than begin in the first epoch."""
        count = max(1, min(count, -(-self._rounds_an_epoch // self._rounds_a_step)))
        rounds = self._epoch(0)[: (count - 1) * self._rounds_a_step]
        earlier = rounds.reshape(count - 1, self._rounds_a_step, self._ranks, self._size)
        return np.concatenate([earlier, self.step(len(rounds))[None]])
