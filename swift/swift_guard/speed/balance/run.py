"""Hold the objects that one trainer needs while its steps are balanced."""

from collections.abc import Iterator
from contextlib import contextmanager

from swift_guard import get_device, settings
from swift_guard.common import arithmetic, timing
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Planner, SampleLengths
from swift_guard.speed.balance.sampler_order import SamplerOrder
from swift_guard.speed.balance.schedule import Schedule
from swift_guard.speed.balance.weights import LossWeighting
from swift_guard.upstream import Trainer, mpu


def _create_planner(trainer: Trainer, samples: SampleLengths, order: SamplerOrder) -> Planner:
    """Create the planner. Its inputs are the same on all ranks, so all ranks compute the same plans."""
    args = trainer.args
    layout = timing.Layout.of(args, has_experts=bool(trainer.config.num_moe_experts))
    device = timing.CPU if get_device() == 'cpu' else timing.ACCELERATOR
    cost_model = timing.CostModel(arithmetic.of(trainer.config), layout, device)
    first_steps = order.first_steps(args.train_iters)
    return Planner(samples, cost_model, first_steps, settings.BALANCE_TOKENS.get(), padding.micro_batch_multiple(args))


class BalancedRun:
    """One trainer's schedule of micro-batches, and what its losses must know about the current step.

    A step's count ratio is its number of micro-batches, divided by the original number. Upstream averages over
    micro-batches in several places, and the ratio corrects those averages.
    """

    def __init__(self, trainer: Trainer, samples: SampleLengths, sampler: object) -> None:
        args = trainer.args
        mtp_heads = 0
        if args.mtp_num_layers:
            mtp_heads = getattr(trainer.config, 'mtp_unroll_steps', 1) or 0
        self.weighting = LossWeighting.of(args, mtp_heads)
        self.original_count = args.num_microbatches

        order = SamplerOrder(sampler, self.original_count)
        planner = _create_planner(trainer, samples, order)
        # A resumed run continues after the samples that it has trained on.
        first_round = trainer.state.consumed_train_samples * self.original_count // args.global_batch_size
        self.schedule = Schedule(order, planner, mpu.get_data_parallel_rank(), first_round, self.original_count)
        self.max_micro_batch_tokens = planner.max_micro_batch_tokens

        self.count_ratio = 0.0  # 0 outside a training step, such as in an evaluation
        self._ratios_since_log: list[float] = []

    @contextmanager
    def step(self) -> Iterator[int]:
        """Begin the next training step, and yield its number of micro-batches."""
        count = self.schedule.begin_step()
        self.count_ratio = count / self.original_count
        self._ratios_since_log.append(self.count_ratio)
        try:
            yield count
        finally:
            self.count_ratio = 0.0

    def take_mean_count_ratio(self) -> float:
        """Return the mean of (balanced / original number of micro-batches) over the steps since the last call, or 1."""
        ratios = self._ratios_since_log
        self._ratios_since_log = []
        if not ratios:
            return 1.0
        return sum(ratios) / len(ratios)
