"""The planner's plans are valid and within their limits, and it knows upstream's order of the samples."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_guard.common.arithmetic import ModelFlops
from swift_guard.common.timing import ACCELERATOR, CPU, CostModel, Layout, _simulate_pipeline
from swift_guard.speed.balance.planner import Planner, SampleLengths
from tests.harness.ranks import in_process

MODEL = ModelFlops(
    layers=8,
    expert_layers=4,
    dense=10**7,
    experts=10**7,
    head=10**6,
    linear_attention=0,
    full_attention=8192,
    windowed_attention=0,
    window=0,
    complete=True,
)


@st.composite
def layouts(draw):
    """Draw a layout that Megatron accepts."""
    peers = draw(st.sampled_from([1, 1, 2, 4]))
    stages = draw(st.integers(1, 4))
    chunks = draw(st.integers(1, 2)) if stages > 1 else 1
    interleave = draw(st.integers(stages, stages + 2)) if chunks > 1 else 1
    ranks = peers * draw(st.integers(1, 3))
    return Layout(ranks, peers, stages, chunks, interleave, padded=draw(st.booleans()))


@st.composite
def jobs(draw):
    """Draw the samples, the cost model and three steps of a job."""
    layout = draw(layouts())
    micro_batches = layout.next_allowed_count(draw(st.integers(1, 9)))
    micro_batch_size = draw(st.integers(1, 4))
    shape = (3, micro_batches, layout.ranks, micro_batch_size)
    count = np.prod(shape)

    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    sigma = draw(st.sampled_from([0, 0.9, 2]))
    sequences_per_sample = draw(st.integers(1, 2))
    lengths = 1 + rng.lognormal(6, sigma, (count, sequences_per_sample))
    has_media = rng.random(count) < draw(st.sampled_from([0, 0.3]))

    timing = CostModel(MODEL, layout, draw(st.sampled_from([CPU, ACCELERATOR])))
    return SampleLengths(lengths.astype(int), has_media), timing, np.arange(count).reshape(shape)


def tokens_in(batch, samples, layout):
    """Return the size of a micro-batch, with its padding."""
    lengths = samples.lengths[batch]
    return lengths.max() * lengths.size if layout.padded else lengths.sum()


def most_in_flight(ranks, window, samples, layout):
    """Return the most tokens that `window` consecutive micro-batches of one rank hold."""
    most = 0
    for batches in ranks:
        sizes = [tokens_in(batch, samples, layout) for batch in batches]
        for start in range(len(sizes)):
            most = max(most, sum(sizes[start : start + window]))
    return most


def batches_by_rank(plan, step, layout):
    """Return the plan's dataset indices as [rank][micro-batch][sample]."""
    ranks = []
    for rank in range(layout.ranks):
        ranks.append([step.ravel()[positions] for positions in plan.of_rank(rank)])
    return ranks


@settings(max_examples=150, deadline=None, derandomize=True)
@given(jobs())
def test_a_plan_is_valid_and_has_each_sample_once_in_no_more_memory_or_time(job):
    samples, timing, steps = job
    layout = timing.layout
    planner = Planner(samples, timing, steps)
    plan = planner.plan(steps[1])
    ranks = batches_by_rank(plan, steps[1], layout)

    all_batches = list(itertools.chain.from_iterable(ranks))
    assert sorted(np.concatenate(all_batches)) == sorted(steps[1].ravel())
    assert min(map(len, all_batches)) > 0
    assert {len(batches) for batches in ranks} == {plan.micro_batches}
    assert plan.micro_batches >= layout.interleave
    assert not 0 < plan.micro_batches % layout.interleave < layout.stages
    assert plan.time <= planner.original_plan(steps[1]).time

    original_ranks = np.concatenate([step.swapaxes(0, 1) for step in steps])
    for window in range(1, layout.stages + 1):
        assert most_in_flight(ranks, window, samples, layout) <= most_in_flight(original_ranks, window, samples, layout)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(jobs().filter(lambda job: job[1].layout.chunks == 1), st.sampled_from([1, 500, 5000]))
def test_only_a_single_sample_may_exceed_the_budget(job, budget):
    samples, timing, steps = job
    plan = Planner(samples, timing, steps, budget).plan(steps[0])
    for batch in itertools.chain.from_iterable(batches_by_rank(plan, steps[0], timing.layout)):
        if len(batch) != 1:
            assert tokens_in(batch, samples, timing.layout) <= budget


def test_the_budget_holds_where_the_search_skips_one_sample_per_micro_batch():
    """Nine samples of 404 tokens need nine micro-batches of 500. The search tries eight, and would try ten next."""
    samples = SampleLengths(np.full((9, 1), 404), np.zeros(9, bool))
    steps = np.arange(9).reshape(1, 3, 1, 3)
    plan = Planner(samples, CostModel(MODEL, Layout(ranks=1), CPU), steps, budget=500).plan(steps[0])
    assert [len(batch) for batch in plan.of_rank(0)] == [1] * 9


def test_the_simulated_pipeline_has_the_known_bubble():
    assert _simulate_pipeline(np.full((6, 1), 30.0), 4).tolist() == [(6 + 3) * 30]
    # The long micro-batch passes each stage alone, and the short one's backward pass follows it.
    assert _simulate_pipeline(np.array([[300.0], [3.0]]), 2).tolist() == [100 + 100 + 200 + 200 + 2]


def find_orders_that_differ():
    """Return the cases in which the first 60 micro-batches of some rank differ from those of upstream's sampler."""
    from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler as Sampler

    from swift_guard.speed.balance.sampler_order import SamplerOrder

    differing = []
    kinds = {'plain': {'shuffle': False}, 'shuffled': {}, 'sharded': {}, 'grouped': {'group_by_length': True}}
    for kind, count, size, ranks in itertools.product(kinds, range(12, 25), (1, 2, 3), (1, 2, 4)):
        data = {'lengths': np.random.default_rng(0).integers(1, 99, count).tolist()}
        samplers = [
            Sampler(data, count, 0, size, rank, ranks, kind == 'sharded', **kinds[kind]) for rank in range(ranks)
        ]
        order = SamplerOrder(samplers[-1], rounds_per_step=2)
        rounds = np.concatenate([order.step(first_round) for first_round in range(0, 60, 2)])

        expected = []
        for sampler in samplers:
            over_all_epochs = itertools.chain.from_iterable(itertools.repeat(sampler))
            expected.append(list(itertools.islice(over_all_epochs, 60)))
        if rounds.swapaxes(0, 1).tolist() != expected:
            differing.append((kind, count, size, ranks))
    return differing


def test_each_step_has_the_samples_of_upstreams_sampler_over_several_epochs():
    assert in_process(find_orders_that_differ) == []
