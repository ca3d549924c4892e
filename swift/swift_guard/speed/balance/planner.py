"""Choose the fastest split of a step's samples that needs no more memory than training without balancing.

The planner gets a step in its original split: an array of dataset indices with the shape [micro-batch, rank, sample].
It tries a few numbers of micro-batches, lets `assignment` propose a split for each, and times those in the cost model.
The original split is always a candidate. Unless that split exceeds SWIFT_GUARD_BALANCE_TOKENS, the chosen plan is
therefore never slower in that model.

In a job that shares prefixes, a micro-batch costs less than the sum of its samples. Every split, the original one
included, is then timed with the repeats that it keeps within its micro-batches.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.common.prefixes import MIN_REPEATED_SHARE
from swift_guard.common.timing import TIME_PER_TOKEN, CostModel
from swift_guard.speed.balance import assignment, padding
from swift_guard.speed.balance.repeats import Repeats
from swift_guard.upstream import Array, np

MAX_TRIES = 6  # how many numbers of micro-batches are tried for one step
# The search goes upwards, so it starts at this fraction of the number that a rough formula finds best.
_FIRST_TRY_FRACTION = 0.7
# Each further heuristic takes time to plan. It is tried only if its kind of prefix can save this fraction of the cost.
_MIN_SAVING_FROM_PREFIXES = 0.05

# The first index of the memory peaks and limits. Only a job that shares prefixes has the last two kinds.
_TOKENS = 0
_EXPERT_TOKENS = 1
_DISTINCT_TOKENS = 3
_DISTINCT_EXPERT_TOKENS = 4


@dataclass
class SampleLengths:
    """What the planner knows about each sample of the dataset."""

    lengths: Array  # [sample, sequence]. A preference pair has two sequences, and any other sample has one
    media: Array  # whether each sample has images, videos or audio
    repeats: Repeats | None = None  # None unless the job shares prefixes


class Plan(NamedTuple):
    """A split of one step's samples over ranks and micro-batches."""

    memory_ratio: float  # the memory needed, divided by the limit. This is 1 for every plan that fits
    time: float  # in the cost model
    micro_batches: int  # per rank
    positions: Array  # each sample's position in the flattened original step
    slots: Array  # for each of those samples: turn * ranks + rank

    def of_rank(self, rank: int) -> list[Array]:
        """Return a rank's micro-batches, each as the positions of its samples in the flattened original step."""
        rank_count = (self.slots.max() + 1) // self.micro_batches
        turn_of_sample, rank_of_sample = np.divmod(self.slots, rank_count)
        on_this_rank = rank_of_sample == rank
        positions = self.positions[on_this_rank]
        turns = turn_of_sample[on_this_rank]
        return [np.sort(positions[turns == turn]) for turn in range(self.micro_batches)]


class _SortedSamples(NamedTuple):
    """The samples of one step, the costliest first."""

    positions: Array  # in the flattened original step
    costs: Array  # without the repeats that a sample has in nearly any micro-batch
    tokens: Array
    media_tokens: Array  # all tokens of a sample with media, and 0 for other samples
    repeats: Repeats | None
    likely_repeated: Array  # the tokens that `costs` leaves out
    majority_prefix: int  # the length of the prefix that most samples have, which each micro-batch computes once


class _MicroBatches(NamedTuple):
    """The sizes of a step's micro-batches, by slot. Padding counts as tokens."""

    samples: Array
    tokens: Array
    distinct_tokens: Array  # equal to `tokens`, unless the job shares prefixes
    media_tokens: Array
    work: Array  # in the cost model


# Splits the samples into at least a given number of micro-batches per rank, with a limit on their tokens.
_Splitter = Callable[[_SortedSamples, int, float], assignment.Partition | None]


class Planner:
    """Plans steps for one dataset and layout. A step's plan does not depend on the steps that were planned before."""

    def __init__(
        self, samples: SampleLengths, timing: CostModel, first_steps: Array, budget: int = 0, multiple: int = 1
    ) -> None:
        """Take the memory limits from the original split of `first_steps`: [step, micro-batch, rank, sample].

        A `budget` other than 0 replaces those limits with a number of tokens per micro-batch. `multiple` is what
        upstream's collator pads the width of each micro-batch to.
        """
        self._samples = samples
        self._timing = timing
        self._layout = timing.layout
        self._budget = budget
        self._multiple = multiple
        self._saving_per_repeat = TIME_PER_TOKEN * timing.arithmetic.shareable // timing.arithmetic.token

        lengths = samples.lengths[first_steps]  # [step, micro-batch, rank, sample, sequence]
        if self._layout.padded:
            sequences = lengths.shape[-2] * lengths.shape[-1]
            tokens = padding.rounded_up(lengths.max((-1, -2)), multiple) * sequences
        else:
            tokens = padding.rounded_up(lengths.sum((-1, -2)), multiple)
        media_tokens = (lengths.sum(-1) * samples.media[first_steps]).sum(-1)
        distinct_tokens = None
        if samples.repeats:
            batch_of_sample = np.arange(first_steps.size) // first_steps.shape[-1]
            repeats = samples.repeats.select(first_steps.ravel())
            distinct_tokens = tokens - self._shared_tokens(repeats, batch_of_sample, tokens, media_tokens)
        self._limits = self._memory_peaks(tokens, media_tokens, distinct_tokens)
        self.max_micro_batch_tokens = budget or int(self._limits[_TOKENS, 0])

    def plan(self, step: Array) -> Plan:
        """Return the fastest plan for a step that fits in memory or, if none fits, the plan that needs the least."""
        samples = self._sort_by_cost(step)
        best, original_peaks = self._evaluate_original(step, samples)
        # A step may always use as much memory as its own original split.
        limits = np.maximum(self._limits, original_peaks)
        max_tokens = self._budget or _max_per_micro_batch(limits[[_TOKENS, _EXPERT_TOKENS]], len(step))

        first_count = self._first_count(samples, max_tokens, limits, len(step))
        for splitter in self._splitters(samples):
            candidates = self._candidates(samples, splitter, first_count, max_tokens)
            best = self._search(samples, candidates, limits, best)

        # Only a budget can leave no plan that fits. The search may have skipped the split that always meets it.
        if best.memory_ratio > 1:
            return self._one_sample_per_micro_batch(samples, max_tokens, limits) or best
        return best

    def original_plan(self, step: Array) -> Plan:
        """Return the original split of a step as a plan, with its time in the cost model."""
        plan, _ = self._evaluate_original(step, self._sort_by_cost(step))
        return plan

    def _search(
        self, samples: _SortedSamples, candidates: Iterator[assignment.Partition], limits: Array, best: Plan
    ) -> Plan:
        """Return the best plan among `best` and these partitions, which have more and more micro-batches."""
        # The time first falls and then rises with the number of micro-batches, so the search ends when it rises.
        # A pipeline's time does not rise steadily, so there the search goes on after one slower try.
        slower_tries_allowed = 1 if self._layout.stages > 1 else 0
        slower_tries = 0
        fastest_time = math.inf
        for partition in candidates:
            plan = self._arrange(samples, partition, limits)
            if (plan.memory_ratio, plan.time) < (best.memory_ratio, best.time):
                best = plan
            if fastest_time <= plan.time < math.inf:
                slower_tries += 1
            fastest_time = min(fastest_time, plan.time)
            if slower_tries > slower_tries_allowed:
                break
        return best

    def _sort_by_cost(self, step: Array) -> _SortedSamples:
        """Compute the cost of each sample of a step, and sort by it. Samples of equal cost keep their order."""
        indices = step.ravel()
        lengths = self._samples.lengths[indices].astype(float)
        media_tokens = lengths.sum(1) * self._samples.media[indices]
        if self._layout.padded:
            # Both sequences of a pair are in one micro-batch, so they are padded at least to the longer one.
            lengths[:] = padding.rounded_up(lengths.max(1, keepdims=True), self._multiple)
        costs = self._timing.sequence_times(lengths).sum(1)

        repeats = self._samples.repeats
        likely_repeated = np.zeros(len(indices))
        majority_prefix = 0
        if repeats:
            repeats = repeats.select(indices)
            with_majority = repeats.with_majority()
            likely_repeated = repeats.in_pair + with_majority.astype(float)
            majority_prefix = int(with_majority.max())
            costs -= self._saving_per_repeat * likely_repeated

        order = np.argsort(-costs, kind='stable')
        if repeats:
            repeats = repeats.select(order)
        tokens = lengths.sum(1)
        return _SortedSamples(
            order, costs[order], tokens[order], media_tokens[order], repeats, likely_repeated[order], majority_prefix
        )

    def _splitters(self, samples: _SortedSamples) -> Iterator[_Splitter]:
        """Yield the heuristics that are worth trying on these samples."""
        yield self._partition
        if not samples.repeats:
            return
        min_saving = _MIN_SAVING_FROM_PREFIXES * samples.costs.sum()
        if self._saving_per_repeat * samples.likely_repeated.sum() > min_saving:
            yield self._partition_by_all_tokens
        in_one_batch = samples.repeats.per_micro_batch(np.zeros_like(samples.positions))[0]
        further_repeats = in_one_batch + samples.majority_prefix - samples.likely_repeated.sum()
        if self._saving_per_repeat * further_repeats > min_saving:
            yield self._partition_by_prefix

    def _first_count(self, samples: _SortedSamples, max_tokens: float, limits: Array, original_count: int) -> int:
        """Return the number of micro-batches per rank at which the search begins."""
        layout = self._layout
        overhead = self._timing.overhead + self._saving_per_repeat * samples.majority_prefix
        max_count = len(samples.positions) // layout.ranks
        # More micro-batches shrink the pipeline's bubble and add overhead. At this number, the two effects are equal.
        break_even = min(math.sqrt(layout.bubble * samples.costs.sum() / layout.ranks / overhead), max_count)
        needed_for_memory = math.ceil(samples.tokens.clip(max=max_tokens).sum() / (max_tokens * layout.ranks))
        if samples.repeats and not self._budget:
            max_distinct = _max_per_micro_batch(limits[[_DISTINCT_TOKENS, _DISTINCT_EXPERT_TOKENS]], original_count)
            # However the samples are split, each distinct token of the step is in some micro-batch.
            distinct = samples.tokens.sum() - samples.repeats.per_micro_batch(np.zeros_like(samples.positions))[0]
            needed_for_memory = max(needed_for_memory, math.ceil(distinct / (max_distinct * layout.ranks)))
        return min(max_count, max(int(_FIRST_TRY_FRACTION * break_even), needed_for_memory))

    def _candidates(
        self, samples: _SortedSamples, splitter: _Splitter, count: int, max_tokens: float
    ) -> Iterator[assignment.Partition]:
        """Yield up to `MAX_TRIES` partitions of the samples, with `count` and then more micro-batches per rank."""
        layout = self._layout
        max_count = len(samples.positions) // layout.ranks
        for try_number in range(1, MAX_TRIES + 1):
            if try_number == MAX_TRIES:
                count = max_count  # one sample per micro-batch meets any budget
            count = layout.next_allowed_count(count)
            if count > max_count:
                return
            partition = splitter(samples, count, max_tokens)
            if partition is None:
                return
            yield partition
            count = partition.batches_per_rank(layout)
            count += max(1, count // 4)

    def _partition(self, samples: _SortedSamples, count: int, max_tokens: float) -> assignment.Partition | None:
        """Split the samples into `count` micro-batches per rank, or into more if padding requires it.

        Return None if that takes more micro-batches than there are samples.
        """
        if self._layout.padded:
            overhead = self._timing.overhead
            return assignment.partition_padded(samples.costs, samples.tokens, self._layout, count, max_tokens, overhead)
        return assignment.partition_padding_free(samples.costs, self._layout, count)

    def _partition_by_all_tokens(self, samples: _SortedSamples, count: int, max_tokens: float) -> assignment.Partition:
        """Split the samples into `count` micro-batches per rank that are even in size, and distribute those by cost.

        Repeats cost little time but count towards the limit on all tokens. So micro-batches of even cost may not fit.
        """
        longest_first = np.argsort(-samples.tokens, kind='stable')
        tokens = samples.tokens[longest_first].astype(int).tolist()
        batch_of_sample = np.empty_like(longest_first)
        batch_of_sample[longest_first] = assignment.assign_greedily(tokens, count * self._layout.ranks)
        return assignment.distribute(batch_of_sample, self._measure(samples, batch_of_sample).work, self._layout)

    def _partition_by_prefix(self, samples: _SortedSamples, count: int, max_tokens: float) -> assignment.Partition:
        """Split the samples into `count` micro-batches per rank, and keep those with a common prefix together."""
        assert samples.repeats
        order = samples.repeats.prefix_order()
        batch_of_sample = assignment.cut_evenly(order, samples.tokens, count * self._layout.ranks)
        return assignment.distribute(batch_of_sample, self._measure(samples, batch_of_sample).work, self._layout)

    def _one_sample_per_micro_batch(self, samples: _SortedSamples, max_tokens: float, limits: Array) -> Plan | None:
        """Return the plan with the most micro-batches, or None if a virtual pipeline does not accept their number."""
        count = len(samples.positions) // self._layout.ranks
        if self._layout.next_allowed_count(count) != count:
            return None
        partition = self._partition(samples, count, max_tokens)
        if partition is None:
            return None
        return self._arrange(samples, partition, limits)

    def _arrange(self, samples: _SortedSamples, partition: assignment.Partition, limits: Array) -> Plan:
        """Return the partition's first arrangement that fits in memory or, if none fits, its last one."""
        for slots in partition.arrangements(self._layout):
            plan, _ = self._evaluate(samples, slots, limits)
            if plan.memory_ratio == 1:
                break
        return plan

    def _evaluate_original(self, step: Array, samples: _SortedSamples) -> tuple[Plan, Array]:
        micro_batch_size = step.shape[2]
        return self._evaluate(samples, samples.positions // micro_batch_size, limits=None)

    def _evaluate(self, samples: _SortedSamples, slots: Array, limits: Array | None) -> tuple[Plan, Array]:
        """Return the plan that puts the samples into these slots, and its memory peaks.

        A plan that does not fit is not timed, and gets an infinite time. `limits` is None for the original split, which
        is always timed.
        """
        ranks = self._layout.ranks
        batches = _MicroBatches(*(values.reshape(-1, ranks) for values in self._measure(samples, slots)))
        distinct_tokens = batches.distinct_tokens if samples.repeats else None
        peaks = self._memory_peaks(batches.tokens, batches.media_tokens, distinct_tokens)

        memory_ratio = 1
        if self._budget:
            # A sample that is longer than the budget is allowed, if it is alone in its micro-batch.
            largest = np.where(batches.samples > 1, batches.tokens, 0).max()
            memory_ratio = max(1, largest / self._budget)
        elif limits is not None:
            memory_ratio = max(1, (peaks / limits).max())

        time = math.inf
        if memory_ratio == 1 or limits is None:
            time = self._timing.step_time(batches.work, batches.distinct_tokens)
        return Plan(memory_ratio, time, len(batches.samples), samples.positions, slots), peaks

    def _measure(self, samples: _SortedSamples, slots: Array) -> _MicroBatches:
        """Return the sizes and the cost of the micro-batch in each slot."""
        samples_in_slot = np.bincount(slots)
        tokens, work = self._tokens_and_work(samples, slots, samples_in_slot)
        media_tokens = np.bincount(slots, samples.media_tokens)
        if not samples.repeats:
            return _MicroBatches(samples_in_slot, tokens, tokens, media_tokens, work)

        # The samples' costs assume their likely repeats. Replace those with the repeats in these micro-batches.
        shared = self._shared_tokens(samples.repeats, slots, tokens, media_tokens)
        work += self._saving_per_repeat * (np.bincount(slots, samples.likely_repeated) - shared)
        return _MicroBatches(samples_in_slot, tokens, tokens - shared, media_tokens, work)

    def _shared_tokens(self, repeats: Repeats, batch_of_sample: Array, tokens: Array, media_tokens: Array) -> Array:
        """Return how many tokens share-prefix leaves out of each micro-batch, in the shape of `tokens`."""
        repeated = repeats.per_micro_batch(batch_of_sample).reshape(tokens.shape)
        shared = repeated - repeated % self._multiple
        is_sharing = (media_tokens == 0) & (shared > MIN_REPEATED_SHARE * tokens)
        return np.where(is_sharing, shared, 0)

    def _tokens_and_work(self, samples: _SortedSamples, slots: Array, samples_in_slot: Array) -> tuple[Array, Array]:
        """Return the tokens and the cost of the micro-batch in each slot. Both include padding."""
        if self._layout.padded:
            longest = np.zeros(len(samples_in_slot))
            np.maximum.at(longest, slots, samples.tokens)
            costliest = np.zeros(len(samples_in_slot))
            np.maximum.at(costliest, slots, samples.costs)
            return longest * samples_in_slot, costliest * samples_in_slot
        unpadded = np.bincount(slots, samples.tokens)
        tokens = padding.rounded_up(unpadded, self._multiple)
        work = np.bincount(slots, samples.costs) + TIME_PER_TOKEN * (tokens - unpadded)
        return tokens, work

    def _memory_peaks(self, tokens: Array, media_tokens: Array, distinct_tokens: Array | None) -> Array:
        """Return the most tokens that 1, 2, ... consecutive micro-batches hold together, as [kind, number - 1].

        A pipeline stage keeps the activations of several micro-batches at once. The inputs are
        [..., micro-batch, rank]. The three kinds are a rank's tokens, the tokens that its experts get, which are the
        mean over its peers, and the tokens of samples with media.

        With shared prefixes, attention and the head hold all tokens, and the rest of a layer only the distinct ones. A
        micro-batch with fewer repeats needs more memory for as many tokens, so the first two kinds are counted again
        in distinct tokens.
        """
        kinds = [tokens, self._mean_over_peers(tokens), media_tokens]
        if distinct_tokens is not None:
            kinds += [distinct_tokens, self._mean_over_peers(distinct_tokens)]
        in_flight = self._layout.in_flight
        peaks = np.ones((len(kinds), in_flight))
        for kind, counts in enumerate(kinds):
            by_turn = np.moveaxis(counts, -2, 0)
            window_sums = by_turn
            for window in range(1, in_flight + 1):
                peaks[kind, window - 1] = max(1, window_sums.max())
                # Extend each window by the turn before it, unless a window already spans the entire step.
                if len(window_sums) > 1:
                    window_sums = window_sums[1:] + by_turn[:-window]
        return peaks

    def _mean_over_peers(self, counts: Array) -> Array:
        """Reduce [..., rank] to [..., peer group]."""
        peers = self._layout.peers
        return counts.reshape(*counts.shape[:-1], -1, peers).sum(-1) / peers


def _max_per_micro_batch(limits: Array, original_count: int) -> float:
    """Return the most tokens that each of a series of equal micro-batches can have within these kinds of limits."""
    window_sizes = np.arange(1, limits.shape[1] + 1).clip(max=original_count)
    return (limits / window_sizes).min()
