"""What a trainer keeps while its steps are balanced."""

from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard import get_device, settings
from swift_guard.common import arithmetic, timing
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Planner, Rows
from swift_guard.speed.balance.schedule import Schedule
from swift_guard.speed.balance.stock_order import StockOrder
from swift_guard.speed.balance.weights import Loss
from swift_guard.upstream import Trainer, mpu


class BalancedRun:
    """It reads only what all ranks have alike, so they come to the same plans."""

    def __init__(self, trainer: Trainer, rows: Rows, sampler: object) -> None:
        args, config = trainer.args, trainer.config
        self.loss = Loss.of(args, (args.mtp_num_layers and getattr(config, 'mtp_unroll_steps', 1)) or 0)
        self.usual_count = count = args.num_microbatches
        order, layout = StockOrder(sampler, count), timing.Layout.of(args, bool(config.num_moe_experts))
        device = timing.CPU if get_device() == 'cpu' else timing.ACCELERATOR
        costs = timing.Timing(arithmetic.of(config), layout, device)
        steps = order.first_steps(args.train_iters)
        planner = Planner(rows, costs, steps, settings.BALANCE_TOKENS.get(), padding.of_a_micro_batch(args))
        first_round = trainer.state.consumed_train_samples * count // args.global_batch_size
        self.schedule = Schedule(order, planner, mpu.get_data_parallel_rank(), first_round, count)
        self.largest = planner.largest
        self.stretch = 0.0  # within a step: its micro-batches, as a multiple of stock's
        self._stretches: list[float] = []

    @contextmanager
    def step(self) -> Iterator[int]:
        """Gives the number of micro-batches."""
        count = self.schedule.begin_step()
        self.stretch = count / self.usual_count
        self._stretches.append(self.stretch)
        try:
            yield count
        finally:
            self.stretch = 0.0

    def stretch_since_asked(self) -> float:
        stretches, self._stretches = self._stretches or [1], []
        return sum(stretches) / len(stretches)
