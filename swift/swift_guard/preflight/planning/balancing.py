"""What balancing would gain on an accelerator, by the planner's own model and the job's real lengths."""

from swift_guard import settings
from swift_guard.common import timing
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.lengths import Lengths
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Planner, Rows
from swift_guard.speed.balance.stock_order import StockOrder
from swift_guard.upstream import np

MAX_ROWS, PLANNED_STEPS = 100_000, 24


def speedup(stage: Stage, data: Lengths) -> float:
    """Of the forward and backward passes."""
    from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler

    args, weights = stage.args, np.array(data.weights)
    if len(data.sample) == data.rows:
        lengths = np.random.default_rng(0).permutation(np.array(data.sample))
    else:
        count = min(data.rows, max(MAX_ROWS, args.global_batch_size))
        lengths = np.random.default_rng(0).choice(np.array(data.sample), count, p=weights / weights.sum())
    sampler = MegatronPretrainingRandomSampler(
        {'lengths': lengths.tolist()},
        total_samples=len(lengths),
        consumed_samples=0,
        micro_batch_size=args.micro_batch_size,
        data_parallel_rank=0,
        data_parallel_size=args.data_parallel_size,
        data_sharding=False,
        group_by_length=args.group_by_length,
    )
    steps = StockOrder(sampler, args.num_microbatches).first_steps(args.train_iters)
    layout = timing.Layout.of(args, bool(stage.config.num_moe_experts))
    costs = timing.Timing(stage.arithmetic, layout, timing.ACCELERATOR)
    lengths = padding.rounded_up(lengths, padding.of_each_sequence(args.context_parallel_size))
    rows = Rows(lengths, np.zeros(len(lengths), bool))
    planner = Planner(rows, costs, steps, settings.BALANCE_TOKENS.get(), args.padding_to)
    some = np.random.default_rng(0).permutation(steps)[:PLANNED_STEPS]
    return sum(planner.as_stock(step).time for step in some) / sum(planner.deal(step).time for step in some)
