"""Find out which samples upstream's sampler gives to every data-parallel rank in each step.

The order comes from copies of upstream's own `MegatronPretrainingRandomSampler`, so its shuffling is not repeated here.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from swift_guard.upstream import Array, np

_NO_SAMPLE = -1


class SamplerOrder:
    """The original order of the samples, on all ranks.

    A round is one micro-batch on every rank: an array of dataset indices with the shape [rank, sample]. Rounds are
    numbered from the start of the training, across epochs and launches.
    """

    def __init__(self, sampler: Any, rounds_per_step: int) -> None:
        self._sampler = sampler
        self._rounds_per_step = rounds_per_step
        self._ranks = sampler.data_parallel_size
        self._micro_batch_size = sampler.micro_batch_size
        self._rounds_per_epoch = sampler.total_samples // (self._ranks * self._micro_batch_size)
        self._epoch = lru_cache(maxsize=3)(self._draw_epoch)

    def step(self, first_round: int) -> Array:
        """Return the step that begins at this round, as [micro-batch, rank, sample]."""
        numbers = range(first_round, first_round + self._rounds_per_step)
        return np.stack([self._round(number) for number in numbers])

    def first_steps(self, count: int) -> Array:
        """Return up to `count` of the steps that begin in the first epoch, as [step, micro-batch, rank, sample]."""
        steps_in_first_epoch = math.ceil(self._rounds_per_epoch / self._rounds_per_step)
        count = max(1, min(count, steps_in_first_epoch))
        # Only the last of these steps can reach into the second epoch.
        earlier_rounds = self._epoch(0)[: (count - 1) * self._rounds_per_step]
        earlier_steps = earlier_rounds.reshape(count - 1, self._rounds_per_step, self._ranks, self._micro_batch_size)
        last_step = self.step(len(earlier_rounds))
        return np.concatenate([earlier_steps, last_step[None]])

    def _run_sampler(self, epoch: int, **overrides: int) -> Iterator[int]:
        """Iterate over the indices that a copy of the sampler yields in an epoch, with some attributes replaced."""
        sampler = copy.copy(self._sampler)
        consumed_samples = epoch * self._rounds_per_epoch * self._ranks * self._micro_batch_size
        vars(sampler).update(overrides, epoch=epoch, consumed_samples=consumed_samples)
        return itertools.chain.from_iterable(sampler)

    def _draw_epoch(self, epoch: int) -> Array:
        """Return an epoch as [round, rank, sample]. An extra last round holds the leftover samples and `_NO_SAMPLE`."""
        size = self._micro_batch_size
        rounds = self._rounds_per_epoch + 1
        indices = np.full((rounds * size, self._ranks), _NO_SAMPLE)
        if self._sampler.shuffle and self._sampler.data_sharding:
            # Each rank shuffles a shard of its own, and leaves nothing over.
            for rank in range(self._ranks):
                indices[:-size, rank] = np.fromiter(self._run_sampler(epoch, data_parallel_rank=rank), int)
        else:
            # Each rank takes every n-th sample of one order. A sampler for a single rank yields all of that order.
            # With group_by_length, the order also has the samples that fill no micro-batch. A size of 1 yields those.
            batch_size = 1 if self._sampler.group_by_length else size
            drawn = self._run_sampler(epoch, data_parallel_rank=0, data_parallel_size=1, micro_batch_size=batch_size)
            order = np.fromiter(drawn, int)
            indices.ravel()[: len(order)] = order
        return indices.reshape(rounds, size, self._ranks).transpose(0, 2, 1)

    def _round(self, number: int) -> Array:
        """Return one round, with upstream's behaviour at the end of an epoch.

        If a rank's leftover samples fill a micro-batch, upstream runs that micro-batch in place of the rank's first one
        of the next epoch. If that epoch has only one round, the rank thereby skips the epoch, and its leftovers too.
        """
        epoch, round_in_epoch = divmod(number, self._rounds_per_epoch)
        follows_an_epoch = epoch > 0 and round_in_epoch == 0
        follows_skipped_epoch = self._rounds_per_epoch == 1 and epoch % 2 == 0
        if not follows_an_epoch or follows_skipped_epoch:
            return self._epoch(epoch)[round_in_epoch]
        leftover = self._epoch(epoch - 1)[-1]
        fills_micro_batch = (leftover != _NO_SAMPLE).all(1, keepdims=True)
        return np.where(fills_micro_batch, leftover, self._epoch(epoch)[0])
