"""With shared prefixes, the planner counts the tokens that share-prefix computes, and keeps the gain of sharing."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_guard.common import prefixes
from swift_guard.common.prefixes import MIN_REPEATED_SHARE
from swift_guard.common.timing import ACCELERATOR, CostModel, Layout
from swift_guard.speed.balance import assignment
from swift_guard.speed.balance.planner import Planner, SampleLengths
from swift_guard.speed.balance.repeats import Repeats
from swift_guard.speed.balance.stored_repeats import Anchors
from tests.speed.test_planner import MODEL, batches_by_rank, layouts

# The matrix products of an 8B model, so that tokens cost more than launching a micro-batch does.
LARGE_MODEL = replace(MODEL, dense=14 * 10**9, experts=10**9, head=10**9, full_attention=6 * 10**5)
SHARING_MODEL = replace(LARGE_MODEL, shareable=LARGE_MODEL.dense + LARGE_MODEL.experts)


def draw_samples(count, system_prompts=(0,), *, pairs=False, seed=0):
    """Return each sample's sequences. `system_prompts` has the lengths of the prompts that the samples begin with."""
    rng = np.random.default_rng(seed)

    def text(length):
        return rng.integers(0, 150_000, length)

    def ragged_text():
        return text(2 + int(rng.lognormal(5, 0.9)))

    beginnings = [text(length) for length in system_prompts]
    samples = []
    for _ in range(count):
        prompt = np.concatenate([beginnings[rng.integers(len(beginnings))], ragged_text()])
        samples.append([np.concatenate([prompt, ragged_text()]) for _ in range(1 + pairs)])
    return samples


def describe(samples, anchor_count=512):
    """Return what the planner knows about these samples."""

    def read_sample(index):
        names = ['input_ids'] if len(samples[index]) == 1 else ['chosen_input_ids', 'rejected_input_ids']
        return dict(zip(names, samples[index], strict=True))

    anchors = Anchors(read_sample, len(samples), anchor_count)
    repeats = anchors.repeats(anchors.compare(range(len(samples))))
    lengths = np.array([list(map(len, sample)) for sample in samples])
    return SampleLengths(lengths, np.zeros(len(samples), bool), repeats)


def repeated_tokens(samples, batch):
    """Return how many tokens of this micro-batch repeat a prefix."""
    return sum(prefixes.repeated_lengths([sequence for index in batch for sequence in samples[index]]))


def distinct_tokens(samples, batch):
    """Return how many tokens of this micro-batch the decoder computes."""
    tokens = sum(len(sequence) for index in batch for sequence in samples[index])
    repeated = repeated_tokens(samples, batch)
    if repeated <= MIN_REPEATED_SHARE * tokens:
        return tokens
    return tokens - repeated


def planned_batches(planner, steps, layout):
    """Return the micro-batches of all steps and ranks."""
    batches = []
    for step in steps:
        batches += itertools.chain.from_iterable(batches_by_rank(planner.plan(step), step, layout))
    return batches


# With two different tokens, sequences often are equal, or begin with one another.
SEQUENCES = st.lists(st.sampled_from([1, 256]), min_size=1, max_size=6).map(np.array)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(SEQUENCES, SEQUENCES), min_size=3, max_size=12), st.integers(1, 2), st.integers(1, 12))
def test_no_repeat_is_counted_that_sharing_would_not_find(pairs, sequences_per_sample, anchor_count):
    samples = [pair[:sequences_per_sample] for pair in pairs]
    batch_of_sample = np.arange(len(samples)) % 3
    counts = describe(samples, anchor_count).repeats.per_micro_batch(batch_of_sample)
    for batch, count in enumerate(counts):
        assert count <= repeated_tokens(samples, np.flatnonzero(batch_of_sample == batch))


@pytest.mark.parametrize('pairs', [False, True])
def test_a_few_anchors_find_nested_system_prompts_exactly(pairs):
    samples = draw_samples(200, system_prompts=(0, 300, 700), pairs=pairs)
    template = np.arange(9)  # all samples begin with these tokens, before their system prompts differ
    samples = [[np.concatenate([template, sequence]) for sequence in sample] for sample in samples]
    counts = describe(samples, anchor_count=16).repeats.per_micro_batch(np.arange(200) // 5)
    assert counts.tolist() == [repeated_tokens(samples, batch) for batch in np.arange(200).reshape(-1, 5)]


def test_repeats_can_be_given_as_lengths():
    repeats = Repeats.from_lengths(in_pair=np.array([30, 40, 50]), in_all_samples=20)
    assert repeats.per_micro_batch(np.array([0, 1, 0])).tolist() == [30 + 50 + 20, 40]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([1, 5, 1000]), min_size=1, max_size=12), st.integers(1, 12))
def test_an_even_cut_leaves_no_micro_batch_empty(tokens, batches):
    batches = min(batches, len(tokens))
    batch_of_sample = assignment.cut_evenly(np.arange(len(tokens)), np.array(tokens), batches)
    assert np.unique(batch_of_sample).tolist() == list(range(batches))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(layouts(), st.integers(1, 3), st.sampled_from([(0,), (900,), (0, 400, 900)]), st.booleans(), st.integers(0, 99))
def test_a_plan_has_each_sample_once_in_no_more_memory_or_time(layout, micro_batch_size, system_prompts, pairs, seed):
    layout = replace(layout, padded=False)
    shape = (2, layout.next_allowed_count(4), layout.ranks, micro_batch_size)
    steps = np.arange(np.prod(shape)).reshape(shape)
    samples = draw_samples(steps.size, system_prompts, pairs=pairs, seed=seed)
    described = describe(samples)
    planner = Planner(described, CostModel(SHARING_MODEL, layout, ACCELERATOR), steps)
    plan = planner.plan(steps[1])
    ranks = batches_by_rank(plan, steps[1], layout)
    assert sorted(np.concatenate(list(itertools.chain.from_iterable(ranks)))) == sorted(steps[1].ravel())
    assert plan.time <= planner.original_plan(steps[1]).time

    def most_in_flight(ranks, size_of):
        sizes = [list(map(size_of, batches)) for batches in ranks]
        return max(np.convolve(of_rank, np.ones(layout.stages)).max() for of_rank in sizes)

    original_ranks = np.concatenate([step.swapaxes(0, 1) for step in steps])
    for size_of in (lambda batch: described.lengths[batch].sum(), lambda batch: distinct_tokens(samples, batch)):
        assert most_in_flight(ranks, size_of) <= most_in_flight(original_ranks, size_of)


def test_a_limit_on_all_tokens_alone_would_let_the_distinct_tokens_grow():
    """The longest pair is nearly all prompt. As many tokens of other pairs would need more memory."""
    samples = draw_samples(64, pairs=True)
    samples[0] = draw_samples(1, system_prompts=(4000,), pairs=True)[0]
    steps = np.arange(64).reshape(2, 32, 1, 1)
    layout = Layout(ranks=1)
    timing = CostModel(SHARING_MODEL, layout, ACCELERATOR)
    described = describe(samples)

    def peak(known):
        batches = planned_batches(Planner(known, timing, steps), steps, layout)
        return max(distinct_tokens(samples, batch) for batch in batches)

    assert peak(described) == distinct_tokens(samples, [0])
    assert peak(replace(described, repeats=None)) > 1.2 * distinct_tokens(samples, [0])


def computed_tokens(system_prompts, layout):
    """Return the distinct tokens of four steps: without balancing, balanced by all tokens, and by distinct tokens."""
    samples = draw_samples(256, system_prompts)
    steps = np.arange(256).reshape(4, -1, layout.ranks, 4)
    timing = CostModel(SHARING_MODEL, layout, ACCELERATOR)
    described = describe(samples)
    splits = [steps.reshape(-1, 4)]
    for known in (replace(described, repeats=None), described):
        splits.append(planned_batches(Planner(known, timing, steps), steps, layout))
    return [sum(distinct_tokens(samples, batch) for batch in batches) for batches in splits]


def test_a_pipeline_does_not_split_samples_with_a_long_system_prompt():
    unbalanced, by_all_tokens, by_distinct_tokens = computed_tokens((3000,), Layout(ranks=2, stages=4))
    assert by_all_tokens > 1.5 * unbalanced
    assert by_distinct_tokens < 1.1 * unbalanced  # a few more micro-batches still pay, by shrinking the bubble


def test_samples_with_the_same_tools_are_put_together():
    unbalanced, by_all_tokens, by_distinct_tokens = computed_tokens((3000,) * 4, Layout(ranks=2))
    assert by_all_tokens > 0.9 * unbalanced
    assert by_distinct_tokens < 0.7 * unbalanced


def test_ranks_are_balanced_although_a_system_prompt_fills_the_limit_on_all_tokens():
    """Micro-batches of even cost would have uneven numbers of samples, and so too many tokens."""
    samples = draw_samples(512, (2000,), pairs=True)
    steps = np.arange(512).reshape(4, 8, 8, 2)
    planner = Planner(describe(samples), CostModel(SHARING_MODEL, Layout(ranks=8), ACCELERATOR), steps)
    unbalanced_time = sum(planner.original_plan(step).time for step in steps)
    assert unbalanced_time > 1.05 * sum(planner.plan(step).time for step in steps)


def test_ranks_get_even_distinct_tokens_from_pairs():
    """All pairs have 2,000 tokens. Rank 0 has those that are nearly all prompt."""
    lengths = np.full((16, 2), 1000)
    in_pair = np.array([950, 50] * 8)
    steps = np.arange(16).reshape(1, 8, 2, 1)
    layout = Layout(ranks=2)
    described = SampleLengths(lengths, np.zeros(16, bool), Repeats.from_lengths(in_pair))

    def repeats_by_rank(known):
        plan = Planner(known, CostModel(SHARING_MODEL, layout, ACCELERATOR), steps).plan(steps[0])
        return [in_pair[np.concatenate(batches)].sum() for batches in batches_by_rank(plan, steps[0], layout)]

    assert repeats_by_rank(described) == [4000, 4000]
    assert repeats_by_rank(replace(described, repeats=None)) == [7600, 400]


@pytest.mark.parametrize(
    'repeated, has_media, multiple, shared',
    [(300, False, 1, 300), (300, False, 128, 256), (300, True, 1, 0), (20, False, 1, 0)],
)
def test_the_cost_leaves_out_what_sharing_leaves_out(repeated, has_media, multiple, shared):
    steps = np.arange(2).reshape(1, 1, 1, 2)
    timing = CostModel(SHARING_MODEL, Layout(ranks=1), ACCELERATOR)
    plain = SampleLengths(np.full((2, 1), 512), np.array([False, has_media]))
    sharing = replace(plain, repeats=Repeats.from_lengths(np.zeros(2, int), in_all_samples=repeated))
    times = [
        Planner(known, timing, steps, multiple=multiple).original_plan(steps[0]).time for known in (plain, sharing)
    ]
    assert times[0] - times[1] == shared * (1000 * 15 // 16)
