"""Estimate how much faster balancing would make a job on an accelerator.

The estimate comes from the balancer's own cost model, applied to the real lengths of the job's rows.
"""

from swift_guard import settings
from swift_guard.common import timing
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.lengths import Lengths
from swift_guard.speed.balance import padding
from swift_guard.speed.balance.planner import Planner, SampleLengths
from swift_guard.speed.balance.sampler_order import SamplerOrder
from swift_guard.upstream import Array, np

MAX_SIMULATED_ROWS = 100_000  # for data of which only a sample was measured
SIMULATED_STEPS = 24


def _simulated_dataset(data: Lengths, global_batch_size: int) -> Array:
    """Return sequence lengths like those of the job's data, in random order. The shape is [row, sequence]."""
    measured = np.array(data.measured_lengths)
    random = np.random.default_rng(0)
    if len(measured) == data.rows:
        return random.permutation(measured)

    row_count = min(data.rows, max(MAX_SIMULATED_ROWS, global_batch_size))
    weights = np.array(data.measured_weights)
    return random.choice(measured, row_count, p=weights / weights.sum())


def estimate_speedup(stage: Stage, data: Lengths) -> float:
    """Return the time of the forward and backward passes without balancing, divided by their time with it."""
    from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler

    args = stage.args
    lengths = _simulated_dataset(data, args.global_batch_size)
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
    steps = SamplerOrder(sampler, args.num_microbatches).first_steps(args.train_iters)

    layout = timing.Layout.of(args, bool(stage.config.num_moe_experts))
    cost_model = timing.CostModel(stage.arithmetic, layout, timing.ACCELERATOR)
    padded_lengths = padding.rounded_up(lengths, padding.sequence_multiple(args.context_parallel_size))
    has_media = np.zeros(len(padded_lengths), bool)
    rows = SampleLengths(padded_lengths, has_media)
    planner = Planner(rows, cost_model, steps, settings.BALANCE_TOKENS.get(), args.padding_to)

    simulated_steps = np.random.default_rng(0).permutation(steps)[:SIMULATED_STEPS]
    unbalanced_time = sum(planner.original_plan(step).time for step in simulated_steps)
    balanced_time = sum(planner.plan(step).time for step in simulated_steps)
    return unbalanced_time / balanced_time
