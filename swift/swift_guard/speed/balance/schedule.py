"""Give the data loader one rank's balanced micro-batches, step after step.

A thread plans each step before the loader asks for it.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from swift_guard.speed.balance.planner import Planner
from swift_guard.speed.balance.sampler_order import SamplerOrder

STEPS_AHEAD = 2  # how many steps are planned beyond the one that is asked for


class MicroBatch(list[int]):
    """The dataset indices of a micro-batch, as a batch sampler yields them, with what the loss weights need."""

    original_batches: list[list[int]]  # for each sample, the indices of the original micro-batch that holds it
    count_ratio: float  # the step's number of micro-batches, divided by the original number


class Schedule:
    """An endless batch sampler for one data-parallel rank. Steps are numbered from 0 in each launch."""

    def __init__(
        self, order: SamplerOrder, planner: Planner, rank: int, first_round: int, rounds_per_step: int
    ) -> None:
        self._order = order
        self._planner = planner
        self._rank = rank
        self._first_round = first_round
        self._rounds_per_step = rounds_per_step
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix='swift-guard-balance')
        self._planned_steps: dict[int, Future[list[MicroBatch]]] = {}
        self._next_step = 0

    def _plan_step(self, step: int) -> list[MicroBatch]:
        """Plan a step, and return this rank's micro-batches. This runs in the thread."""
        original = self._order.step(self._first_round + step * self._rounds_per_step)
        original_count, _, micro_batch_size = original.shape
        plan = self._planner.plan(original)

        original_batches = original.reshape(-1, micro_batch_size)
        indices = original_batches.ravel()
        batches = []
        for positions in plan.of_rank(self._rank):
            batch = MicroBatch(indices[positions].tolist())
            batch.original_batches = original_batches[positions // micro_batch_size].tolist()
            batch.count_ratio = plan.micro_batches / original_count
            batches.append(batch)
        return batches

    def _micro_batches_of(self, step: int) -> list[MicroBatch]:
        """Wait for a step's micro-batches, and let the thread plan the steps after it."""
        for coming_step in range(step, step + STEPS_AHEAD + 1):
            if coming_step not in self._planned_steps:
                self._planned_steps[coming_step] = self._executor.submit(self._plan_step, coming_step)
        return self._planned_steps[step].result()

    def begin_step(self) -> int:
        """Return the number of micro-batches of the next training step, and forget the plan of the previous one."""
        step = self._next_step
        self._planned_steps.pop(step - 1, None)
        self._next_step += 1
        return len(self._micro_batches_of(step))

    def __iter__(self) -> Iterator[MicroBatch]:
        """Iterate over the micro-batches of all steps. Each chunk of a virtual pipeline has an iterator of its own."""
        return itertools.chain.from_iterable(map(self._micro_batches_of, itertools.count()))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
