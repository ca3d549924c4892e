"""One rank's micro-batches, step after step. A thread plans each step before the loader asks for it."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from swift_guard.speed.balance.planner import Planner
from swift_guard.speed.balance.stock_order import StockOrder

STEPS_AHEAD = 2


class MicroBatch(list[int]):
    """Its rows, as a batch sampler gives them."""

    groups: list[list[int]]  # for each row, stock's micro-batch that has it
    stretch: float  # the step's micro-batches, as a multiple of stock's


class Schedule:
    def __init__(self, order: StockOrder, planner: Planner, rank: int, first_round: int, rounds_a_step: int) -> None:
        self._order, self._planner, self._rank = order, planner, rank
        self._first_round, self._rounds_a_step = first_round, rounds_a_step
        self._thread = ThreadPoolExecutor(1, 'swift-guard-balance')
        self._plans: dict[int, Future[list[MicroBatch]]] = {}
        self._trained = 0

    def _plan(self, step: int) -> list[MicroBatch]:
        stock = self._order.step(self._first_round + step * self._rounds_a_step)
        deal, groups, batches = self._planner.deal(stock), stock.reshape(-1, stock.shape[2]), []
        for positions in deal.of_rank(self._rank):
            batches.append(batch := MicroBatch(groups.ravel()[positions].tolist()))
            batch.groups, batch.stretch = groups[positions // stock.shape[2]].tolist(), deal.turns / len(stock)
        return batches

    def _step(self, step: int) -> list[MicroBatch]:
        for coming in range(step, step + STEPS_AHEAD + 1):
            if coming not in self._plans:
                self._plans[coming] = self._thread.submit(self._plan, coming)
        return self._plans[step].result()

    def begin_step(self) -> int:
        """Returns its number of micro-batches."""
        self._plans.pop(self._trained - 1, None)
        self._trained += 1
        return len(self._step(self._trained - 1))

    def __iter__(self) -> Iterator[MicroBatch]:
        """Without end. Each chunk of a virtual pipeline has a loader of its own."""
        return itertools.chain.from_iterable(map(self._step, itertools.count()))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
