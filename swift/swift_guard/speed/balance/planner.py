"""Choose the fastest split of a step's samples that needs no more memory than training without balancing.

The planner gets a step in its original split: an array of dataset indices with the shape [micro-batch, rank, sample].
It tries a few numbers of micro-batches, lets `assignment` propose a split for each, and times those in the cost model.
The original split is always a candidate. Unless that split exceeds SWIFT_GUARD_BALANCE_TOKENS, the chosen plan is
therefore never slower in that model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.common.timing import TIME_PER_TOKEN, CostModel
from swift_guard.speed.balance import assignment, padding
from swift_guard.upstream import Array, np

MAX_TRIES = 6  # how many numbers of micro-batches are tried for one step
# The search goes upwards, so it starts at this fraction of the number that a rough formula finds best.
_FIRST_TRY_FRACTION = 0.7


@dataclass
class SampleLengths:
    """What the planner knows about each sample of the dataset."""

    lengths: Array  # [sample, sequence]. A preference pair has two sequences, and any other sample has one
    media: Array  # whether each sample has images, videos or audio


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
    costs: Array
    tokens: Array
    media_tokens: Array  # all tokens of a sample with media, and 0 for other samples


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

        lengths = samples.lengths[first_steps]  # [step, micro-batch, rank, sample, sequence]
        if self._layout.padded:
            sequences = lengths.shape[-2] * lengths.shape[-1]
            tokens = padding.rounded_up(lengths.max((-1, -2)), multiple) * sequences
        else:
            tokens = padding.rounded_up(lengths.sum((-1, -2)), multiple)
        media_tokens = (lengths.sum(-1) * samples.media[first_steps]).sum(-1)
        self._limits = self._memory_peaks(tokens, media_tokens)
        self.max_micro_batch_tokens = budget or int(self._limits[0, 0])

    def plan(self, step: Array) -> Plan:
        """Return the fastest plan for a step that fits in memory or, if none fits, the plan that needs the least."""
        samples = self._sort_by_cost(step)
        best, original_peaks = self._evaluate_original(step, samples)
        # A step may always use as much memory as its own original split.
        limits = np.maximum(self._limits, original_peaks)
        max_tokens = self._budget or _max_tokens_per_micro_batch(limits, len(step))

        # The time first falls and then rises with the number of micro-batches, so the search ends when it rises.
        # A pipeline's time does not rise steadily, so there the search goes on after one slower try.
        slower_tries_allowed = 1 if self._layout.stages > 1 else 0
        slower_tries = 0
        fastest_time = math.inf
        for partition in self._candidates(samples, max_tokens):
            plan = self._arrange(samples, partition, limits)
            if (plan.memory_ratio, plan.time) < (best.memory_ratio, best.time):
                best = plan
            if fastest_time <= plan.time < math.inf:
                slower_tries += 1
            fastest_time = min(fastest_time, plan.time)
            if slower_tries > slower_tries_allowed:
                break

        # Only a budget can leave no plan that fits. The search may have skipped the split that always meets it.
        if best.memory_ratio > 1:
            return self._one_sample_per_micro_batch(samples, max_tokens, limits) or best
        return best

    def original_plan(self, step: Array) -> Plan:
        """Return the original split of a step as a plan, with its time in the cost model."""
        plan, _ = self._evaluate_original(step, self._sort_by_cost(step))
        return plan

    def _sort_by_cost(self, step: Array) -> _SortedSamples:
        """Compute the cost of each sample of a step, and sort by it. Samples of equal cost keep their order."""
        indices = step.ravel()
        lengths = self._samples.lengths[indices].astype(float)
        media_tokens = lengths.sum(1) * self._samples.media[indices]
        if self._layout.padded:
            # Both sequences of a pair are in one micro-batch, so they are padded at least to the longer one.
            lengths[:] = padding.rounded_up(lengths.max(1, keepdims=True), self._multiple)
        costs = self._timing.sequence_times(lengths).sum(1)
        order = np.argsort(-costs, kind='stable')
        return _SortedSamples(order, costs[order], lengths.sum(1)[order], media_tokens[order])

    def _candidates(self, samples: _SortedSamples, max_tokens: float) -> Iterator[assignment.Partition]:
        """Yield up to `MAX_TRIES` partitions of the samples, with more and more micro-batches."""
        layout = self._layout
        overhead = self._timing.overhead
        max_count = len(samples.positions) // layout.ranks
        # More micro-batches shrink the pipeline's bubble and add overhead. At this number, the two effects are equal.
        break_even = min(math.sqrt(layout.bubble * samples.costs.sum() / layout.ranks / overhead), max_count)
        needed_for_memory = math.ceil(samples.tokens.clip(max=max_tokens).sum() / (max_tokens * layout.ranks))
        count = min(max_count, max(int(_FIRST_TRY_FRACTION * break_even), needed_for_memory))

        for try_number in range(1, MAX_TRIES + 1):
            if try_number == MAX_TRIES:
                count = max_count  # one sample per micro-batch meets any budget
            count = layout.next_allowed_count(count)
            if count > max_count:
                return
            partition = self._partition(samples, count, max_tokens)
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
        samples_in_slot = np.bincount(slots)
        tokens, work = self._tokens_and_work(samples, slots, samples_in_slot)
        media_tokens = np.bincount(slots, samples.media_tokens)
        peaks = self._memory_peaks(tokens.reshape(-1, ranks), media_tokens.reshape(-1, ranks))

        memory_ratio = 1
        if self._budget:
            # A sample that is longer than the budget is allowed, if it is alone in its micro-batch.
            largest = np.where(samples_in_slot > 1, tokens, 0).max()
            memory_ratio = max(1, largest / self._budget)
        elif limits is not None:
            memory_ratio = max(1, (peaks / limits).max())

        time = math.inf
        if memory_ratio == 1 or limits is None:
            time = self._timing.step_time(work.reshape(-1, ranks), tokens.reshape(-1, ranks))
        return Plan(memory_ratio, time, len(samples_in_slot) // ranks, samples.positions, slots), peaks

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

    def _memory_peaks(self, tokens: Array, media_tokens: Array) -> Array:
        """Return the most tokens that 1, 2, ... consecutive micro-batches hold together, as [kind, number - 1].

        A pipeline stage keeps the activations of several micro-batches at once. The inputs are
        [..., micro-batch, rank]. The three kinds are a rank's tokens, the tokens that its experts get, which are the
        mean over its peers, and the tokens of samples with media.
        """
        peers = self._layout.peers
        in_flight = self._layout.in_flight
        expert_tokens = tokens.reshape(*tokens.shape[:-1], -1, peers).sum(-1) / peers
        peaks = np.ones((3, in_flight))
        for kind, counts in enumerate((tokens, expert_tokens, media_tokens)):
            by_turn = np.moveaxis(counts, -2, 0)
            window_sums = by_turn
            for window in range(1, in_flight + 1):
                peaks[kind, window - 1] = max(1, window_sums.max())
                # Extend each window by the turn before it, unless a window already spans the entire step.
                if len(window_sums) > 1:
                    window_sums = window_sums[1:] + by_turn[:-window]
        return peaks


def _max_tokens_per_micro_batch(limits: Array, original_count: int) -> float:
    """Return the most tokens that each of a series of equal micro-batches can have within the memory limits.

    Only two of the limits apply: on a rank's own tokens, and on the tokens that its experts get.
    """
    window_sizes = np.arange(1, limits.shape[1] + 1).clip(max=original_count)
    return (limits[:2] / window_sizes).min()
