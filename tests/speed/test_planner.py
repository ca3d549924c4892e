import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_guard.common.arithmetic import Arithmetic
from swift_guard.common.timing import ACCELERATOR, CPU, Layout, Timing, _pipelined
from swift_guard.speed.balance.planner import Planner, Rows
from tests.harness.ranks import in_process

MODEL = Arithmetic(8, 4, 10**7, 10**7, 10**6, 0, 8192, 0, 0, True)


@st.composite
def jobs(draw):
    peers, stages = draw(st.sampled_from([1, 1, 2, 4])), draw(st.integers(1, 4))
    chunks = draw(st.integers(1, 2)) if stages > 1 else 1
    group = draw(st.integers(stages, stages + 2)) if chunks > 1 else 1
    layout = Layout(peers * draw(st.integers(1, 3)), peers, stages, chunks, group, 1, draw(st.booleans()))
    shape = 3, layout.allowed(draw(st.integers(1, 9))), layout.ranks, draw(st.integers(1, 4))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    lengths = 1 + rng.lognormal(6, draw(st.sampled_from([0, 0.9, 2])), (np.prod(shape), draw(st.integers(1, 2))))
    rows = Rows(lengths.astype(int), rng.random(len(lengths)) < draw(st.sampled_from([0, 0.3])))
    return (
        rows,
        Timing(MODEL, layout, draw(st.sampled_from([CPU, ACCELERATOR]))),
        np.arange(len(lengths)).reshape(shape),
    )


def size(rows, layout, batch):
    return rows.lengths[batch].max() * rows.lengths[batch].size if layout.padded else rows.lengths[batch].sum()


def most_in_flight(sizes, window):
    return max(sum(rank[start : start + window]) for rank in sizes for start in range(len(rank)))


def dealt(planner, step, layout):
    deal = planner.deal(step)
    return deal, [[step.ravel()[batch] for batch in deal.of_rank(rank)] for rank in range(layout.ranks)]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(jobs())
def test_a_deal_is_legal_and_has_each_row_once_in_no_more_memory_or_time(job):
    rows, timing, steps = job
    layout, planner = timing.layout, Planner(rows, timing, steps)
    deal, ranks = dealt(planner, steps[1], layout)
    assert sorted(np.concatenate([*itertools.chain(*ranks)])) == sorted(steps[1].ravel())
    assert all(len(rank) == deal.turns and all(map(len, rank)) for rank in ranks)
    assert deal.turns >= layout.group
    assert not 0 < deal.turns % layout.group < layout.stages
    assert deal.time <= planner.as_stock(steps[1]).time
    ours = [[size(rows, layout, batch) for batch in rank] for rank in ranks]
    stock = [[size(rows, layout, batch) for batch in rank] for step in steps for rank in step.swapaxes(0, 1)]
    for window in range(1, layout.stages + 1):
        assert most_in_flight(ours, window) <= most_in_flight(stock, window)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(jobs().filter(lambda job: job[1].layout.chunks == 1), st.sampled_from([1, 500, 5000]))
def test_only_a_row_alone_may_exceed_the_budget(job, budget):
    rows, timing, steps = job
    ranks = dealt(Planner(rows, timing, steps, budget), steps[0], timing.layout)[1]
    assert all(len(batch) == 1 or size(rows, timing.layout, batch) <= budget for rank in ranks for batch in rank)


def test_the_pipeline_has_its_known_bubble():
    assert _pipelined(np.full((6, 1), 30.0), 4).tolist() == [(6 + 3) * 30]
    # The long one passes each stage alone, and the short one's backward pass follows it.
    assert _pipelined(np.array([[300.0], [3.0]]), 2).tolist() == [100 + 100 + 200 + 200 + 2]


def orders_that_differ():
    from swift.megatron.trainers.batch_sampler import MegatronPretrainingRandomSampler as Sampler

    from swift_guard.speed.balance.stock_order import StockOrder

    differing = []
    kinds = {'plain': {'shuffle': False}, 'shuffled': {}, 'sharded': {}, 'grouped': {'group_by_length': True}}
    for kind, count, size, ranks in itertools.product(kinds, range(12, 25), (1, 2, 3), (1, 2, 4)):
        data = {'lengths': np.random.default_rng(0).integers(1, 99, count).tolist()}
        samplers = [
            Sampler(data, count, 0, size, rank, ranks, kind == 'sharded', **kinds[kind]) for rank in range(ranks)
        ]
        order = StockOrder(samplers[-1], 2)
        ours = np.concatenate([order.step(first) for first in range(0, 60, 2)]).swapaxes(0, 1).tolist()
        epochs = (itertools.chain.from_iterable(itertools.repeat(sampler)) for sampler in samplers)
        if ours != [list(itertools.islice(batches, 60)) for batches in epochs]:
            differing.append((kind, count, size, ranks))
    return differing


def test_the_rows_of_each_step_are_those_of_upstreams_samplers_over_epochs():
    assert in_process(orders_that_differ) == []
