"""Ways to deal rows, costliest first, into micro-batches, and those over ranks and turns."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from swift_guard.common.timing import Layout
from swift_guard.upstream import Array, np

_GOLDEN = 0.618034  # its multiples fill an interval evenly


class Bins(NamedTuple):
    """Micro-batches that have a lane, but no rank and no turn yet."""

    of_rows: Array
    lanes: Array
    costs: Array

    def arrangements(self, layout: Layout) -> Iterator[Array]:
        """Each row's place, which is turn x ranks + rank: first for speed, and then for memory."""
        count, peers = len(self.lanes) // layout.ranks, layout.peers
        lane, position = np.divmod(np.argsort(np.lexsort((-self.costs, self.lanes))), count * peers)
        # Peers get bins of like cost. Small ones come first and last, where the pipeline fills and drains.
        turns = np.argsort(np.concatenate([np.arange(count)[::2][::-1], np.arange(count)[1::2]]))
        yield (turns[position // peers] * layout.ranks + lane * peers + position % peers)[self.of_rows]
        if peers > 1 or layout.stages > 1:  # the largest are not held at the same time
            turns = np.argsort(np.argsort(np.arange(count) * _GOLDEN % 1, kind='stable'))
            yield (turns[position % count] * layout.ranks + lane * peers + position // count)[self.of_rows]


def spread(costs: list[int], bins: int, least: int = 1) -> list[int]:
    """The bin of each item: the one that holds least so far, as long as every bin can still get `least` items."""
    heap, held, spare, chosen = list(range(bins)), [0] * bins, len(costs) - bins * least, []
    for cost in costs:
        while not spare and held[heap[0] % bins] >= least:
            heapq.heappop(heap)
        index = heapq.heapreplace(heap, heap[0] + cost * bins) % bins  # an entry is load x bins + index
        spare -= held[index] >= least
        held[index] += 1
        chosen.append(index)
    return chosen


def _over_lanes(costs: Array, layout: Layout, count: int, least: int, items_abreast: int) -> Array:
    """A pipeline's bubble grows with its largest micro-batch, so a lane that gets a huge item gets less else."""
    usual, felt = costs.sum() // (layout.lanes * count * items_abreast), costs.copy()
    felt[: layout.lanes] += (costs[: layout.lanes] - usual).clip(min=0) * (layout.bubble * items_abreast / 2) // 1
    return np.array(spread(felt.astype(int).tolist(), layout.lanes, least))


def unpadded(costs: Array, layout: Layout, count: int) -> Bins:
    """First over the lanes, so that they end together, and then evenly within each."""
    each = count * layout.peers
    lanes = _over_lanes(costs, layout, count, each, layout.peers)
    by_lane = np.argsort(lanes, kind='stable')
    ordered, ends = costs[by_lane].astype(int).tolist(), np.bincount(lanes).cumsum().tolist()
    bins = lanes * each
    bins[by_lane] += [b for start, end in itertools.pairwise([0, *ends]) for b in spread(ordered[start:end], each)]
    return Bins(bins, np.arange(count * layout.ranks) // each, np.bincount(bins, costs))


def _runs(costs: list[int], sizes: list[int], room: float, launch: int) -> list[int]:
    """Where each run of like rows starts. One ends when its padding would cost more than another launch."""
    starts, padding = [0], 0
    for index, cost in enumerate(costs[1:], 1):
        padding += costs[starts[-1]] - cost
        if padding > launch or (index - starts[-1] + 1) * sizes[starts[-1]] > room:
            starts.append(index)
            padding = 0
    return starts


def _halved(starts: list[int], costs: list[int], wanted: int) -> list[int]:
    """Splits the costliest runs until there are that many."""

    def entry(start: int, end: int) -> tuple[int, int, int]:
        return -costs[start] * (end - start) * (end - start > 1), start, end

    heap = sorted(itertools.starmap(entry, itertools.pairwise([*starts, len(costs)])))
    while len(heap) < wanted:
        _, start, end = heap[0]
        heapq.heapreplace(heap, entry(start, (start + end) // 2))
        heapq.heappush(heap, entry((start + end) // 2, end))
    return sorted(start for _, start, _ in heap)


def padded(costs: Array, sizes: Array, layout: Layout, count: int, room: float, launch: int) -> Bins | None:
    """Into `count` micro-batches a rank or more. None if that takes more than there are rows."""
    plain = costs.astype(int).tolist()
    starts = _runs(plain, sizes.tolist(), min(room, 1.5 * sizes.sum() / (count * layout.ranks)), launch)
    count = layout.allowed(max(count, -(-len(starts) // layout.ranks)))
    if count * layout.ranks > len(costs):
        return None
    starts = _halved(starts, plain, count * layout.ranks)
    rows = np.diff([*starts, len(costs)])
    run_costs = costs[starts] * rows
    order = np.argsort(-run_costs, kind='stable')
    lanes = np.empty_like(order)
    lanes[order] = _over_lanes(run_costs[order[:: layout.peers]], layout, count, count, 1).repeat(layout.peers)
    return Bins(np.arange(len(rows)).repeat(rows), lanes, run_costs)
