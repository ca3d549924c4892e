"""Heuristics that assign samples to micro-batches, and micro-batches to ranks and turns.

A micro-batch's turn is its position among the micro-batches of its rank. Its slot is `turn * ranks + rank`. Peers and
peer groups are explained at `Layout`. All functions here expect the samples sorted by cost, the costliest first.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard.common.timing import Layout
from swift_guard.upstream import Array, np

# The inverse of the golden ratio. The fractional parts of its multiples are spread evenly between 0 and 1.
_GOLDEN_RATIO = 0.618034
# A padded micro-batch takes no further sample if it would exceed this multiple of the mean size.
_MAX_SIZE_OVER_MEAN = 1.5


class Partition(NamedTuple):
    """A split of a step's samples into micro-batches, which have no rank and no position in the step yet.

    Each micro-batch already has a peer group: the data-parallel ranks that share experts or FSDP shards.
    """

    batch_of_sample: Array
    group_of_batch: Array
    batch_costs: Array

    def batches_per_rank(self, layout: Layout) -> int:
        return len(self.group_of_batch) // layout.ranks

    def arrangements(self, layout: Layout) -> Iterator[Array]:
        """Yield ways to place the micro-batches: the fastest first, and then possibly one that needs less memory.

        Each is an array of every sample's slot: its micro-batch's position in the step * ranks + its rank.
        """
        count = self.batches_per_rank(layout)
        peers = layout.peers
        # `position` numbers the micro-batches of each peer group by cost, with 0 for the costliest.
        by_group_and_cost = np.lexsort((-self.batch_costs, self.group_of_batch))
        group, position = np.divmod(np.argsort(by_group_and_cost), count * peers)
        first_rank = group * peers

        # Peers wait for each other, so in each turn they get micro-batches of similar cost.
        turn = _turns_with_costliest_in_the_middle(count)[position // peers]
        slots = turn * layout.ranks + first_rank + position % peers
        yield slots[self.batch_of_sample]

        # Peers and pipeline stages hold several micro-batches at once. Keep the largest ones from coinciding.
        if peers > 1 or layout.stages > 1:
            turn = _scattered_turns(count)[position % count]
            slots = turn * layout.ranks + first_rank + position // count
            yield slots[self.batch_of_sample]


def _turns_with_costliest_in_the_middle(count: int) -> Array:
    """Return the position in the step of each micro-batch, for micro-batches that are sorted by cost.

    The costliest run in the middle, so that small ones run while the pipeline fills and drains.
    """
    positions = np.arange(count)
    rising_costs = positions[::2][::-1]
    falling_costs = positions[1::2]
    return np.argsort(np.concatenate([rising_costs, falling_costs]))


def _scattered_turns(count: int) -> Array:
    """Return the position in the step of each cost-sorted micro-batch, such that similar costs run far apart."""
    fractions = np.arange(count) * _GOLDEN_RATIO % 1
    return np.argsort(np.argsort(fractions, kind='stable'))


def assign_greedily(costs: list[int], bins: int, min_items: int = 1) -> list[int]:
    """Put each item into the bin with the lowest load so far, and return the bin of each item.

    Every bin gets at least `min_items` items. Of bins with the same load, the one with the lowest index is taken.
    """
    # A heap entry is the single number `load * bins + index`, which compares faster than a tuple.
    heap = list(range(bins))
    items_in_bin = [0] * bins
    spare_items = len(costs) - bins * min_items
    bin_of_item = []
    for cost in costs:
        # Once all remaining items are needed to reach the minimum, the bins that have reached it take no more.
        while not spare_items and items_in_bin[heap[0] % bins] >= min_items:
            heapq.heappop(heap)
        index = heapq.heapreplace(heap, heap[0] + cost * bins) % bins
        if items_in_bin[index] >= min_items:
            spare_items -= 1
        items_in_bin[index] += 1
        bin_of_item.append(index)
    return bin_of_item


def _assign_to_peer_groups(costs: Array, layout: Layout, count: int, batches_per_turn: int) -> Array:
    """Return each item's peer group. Every group gets enough items to fill `batches_per_turn` in all `count` turns.

    A pipeline's bubble grows with its largest micro-batch. So a group with a very costly item gets less other work.
    """
    groups = layout.peer_groups
    min_items = count * batches_per_turn
    mean_batch_cost = costs.sum() // (groups * min_items)
    # The costliest items go to one group each, and are each the largest of their group.
    above_mean = (costs[:groups] - mean_batch_cost).clip(min=0)
    costs_with_bubble = costs.copy()
    costs_with_bubble[:groups] += above_mean * (layout.bubble * batches_per_turn / 2) // 1
    return np.array(assign_greedily(costs_with_bubble.astype(int).tolist(), groups, min_items))


def partition_padding_free(costs: Array, layout: Layout, count: int) -> Partition:
    """Split the samples into `count` micro-batches per rank, each of which costs the sum of its samples.

    The samples go first to peer groups, so that those finish together, and then evenly to each group's micro-batches.
    """
    batches_per_group = count * layout.peers
    group_of_sample = _assign_to_peer_groups(costs, layout, count, batches_per_turn=layout.peers)

    by_group = np.argsort(group_of_sample, kind='stable')
    costs_by_group = costs[by_group].astype(int).tolist()
    group_ends = np.bincount(group_of_sample).cumsum().tolist()
    batch_within_group = []
    for start, end in itertools.pairwise([0, *group_ends]):
        batch_within_group += assign_greedily(costs_by_group[start:end], batches_per_group)

    batch_of_sample = group_of_sample * batches_per_group
    batch_of_sample[by_group] += batch_within_group
    group_of_batch = np.arange(count * layout.ranks) // batches_per_group
    return Partition(batch_of_sample, group_of_batch, np.bincount(batch_of_sample, costs))


def _cut_into_similar_lengths(costs: list[int], tokens: list[int], max_tokens: float, overhead: int) -> list[int]:
    """Cut the sorted samples into padded micro-batches, and return the index at which each one starts.

    A micro-batch ends when it is full, or when its padding would cost more than the overhead of another micro-batch.
    """
    starts = [0]
    padding_cost = 0
    for index, cost in enumerate(costs[1:], 1):
        longest = starts[-1]  # all samples are padded to the first one's length
        padding_cost += costs[longest] - cost
        padded_tokens = (index - longest + 1) * tokens[longest]
        if padding_cost > overhead or padded_tokens > max_tokens:
            starts.append(index)
            padding_cost = 0
    return starts


def _split_costliest(starts: list[int], costs: list[int], wanted: int) -> list[int]:
    """Halve the costliest padded micro-batch until there are `wanted` of them, and return their starts."""

    def heap_entry(start: int, end: int) -> tuple[int, int, int]:
        samples = end - start
        if samples <= 1:
            return 0, start, end  # sorts last, because a single sample cannot be split
        return -costs[start] * samples, start, end

    heap = sorted(heap_entry(start, end) for start, end in itertools.pairwise([*starts, len(costs)]))
    while len(heap) < wanted:
        _, start, end = heap[0]
        middle = (start + end) // 2
        heapq.heapreplace(heap, heap_entry(start, middle))
        heapq.heappush(heap, heap_entry(middle, end))
    return sorted(start for _, start, _ in heap)


def partition_padded(
    costs: Array, tokens: Array, layout: Layout, count: int, max_tokens: float, overhead: int
) -> Partition | None:
    """Split the samples into at least `count` padded micro-batches per rank, each with samples of similar length.

    Return None if that takes more micro-batches than there are samples.
    """
    cost_list = costs.astype(int).tolist()
    size_limit = min(max_tokens, _MAX_SIZE_OVER_MEAN * tokens.sum() / (count * layout.ranks))
    starts = _cut_into_similar_lengths(cost_list, tokens.tolist(), size_limit, overhead)

    # All ranks need the same number of micro-batches.
    count = layout.next_allowed_count(max(count, math.ceil(len(starts) / layout.ranks)))
    if count * layout.ranks > len(costs):
        return None
    starts = _split_costliest(starts, cost_list, count * layout.ranks)
    samples_in_batch = np.diff([*starts, len(costs)])
    batch_costs = costs[starts] * samples_in_batch

    batch_of_sample = np.arange(len(samples_in_batch)).repeat(samples_in_batch)
    return distribute(batch_of_sample, batch_costs, layout)


def cut_evenly(order: Array, tokens: Array, batches: int) -> Array:
    """Cut the samples, in this order, into micro-batches of about equal size. Return each sample's micro-batch."""
    ends = tokens[order].cumsum()
    middles = ends - tokens[order] / 2
    numbers = np.arange(batches)
    starts = np.searchsorted(middles * batches, numbers * ends[-1])
    # A very long sample spans several cuts. Move those cuts apart, so that no micro-batch is empty.
    starts = numbers + np.maximum.accumulate(starts - numbers).clip(max=len(order) - batches)

    batch_of_sample = np.empty_like(order)
    batch_of_sample[order] = numbers.repeat(np.diff(starts, append=len(order)))
    return batch_of_sample


def distribute(batch_of_sample: Array, batch_costs: Array, layout: Layout) -> Partition:
    """Assign finished micro-batches to the peer groups. Their number must be a multiple of the number of ranks."""
    count = len(batch_costs) // layout.ranks
    # Each `peers` micro-batches of similar cost form one turn of a peer group, which costs as much as the costliest.
    by_cost = np.argsort(-batch_costs, kind='stable')
    turn_costs = batch_costs[by_cost[:: layout.peers]]
    group_of_turn = _assign_to_peer_groups(turn_costs, layout, count, batches_per_turn=1)
    group_of_batch = np.empty_like(by_cost)
    group_of_batch[by_cost] = group_of_turn.repeat(layout.peers)
    return Partition(batch_of_sample, group_of_batch, batch_costs)
