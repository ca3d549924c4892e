"""Choose the fastest deal of a step's rows that needs no more memory than stock's largest micro-batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.common.timing import TOKEN, Timing
from swift_guard.speed.balance import dealing, padding
from swift_guard.upstream import Array, np

MAX_TRIES = 6


@dataclass
class Rows:
    lengths: Array  # [row, sequence]: a pair has two
    media: Array  # whether each has any


class Deal(NamedTuple):
    excess: float  # memory, as a multiple of what is allowed, and at least 1
    time: float
    turns: int  # micro-batches a rank
    order: Array  # positions among the step's rows
    places: Array  # of each of those: turn x ranks + rank

    def of_rank(self, rank: int) -> list[Array]:
        """For each of its micro-batches, positions among the step's rows."""
        turns, ranks = np.divmod(self.places, (self.places.max() + 1) // self.turns)
        own, turns = self.order[ranks == rank], turns[ranks == rank]
        return [np.sort(own[turns == turn]) for turn in range(self.turns)]


class _Step(NamedTuple):
    """Its rows, costliest first."""

    order: Array
    costs: Array
    tokens: Array
    with_media: Array


class Planner:
    """Steps are arrays of row numbers, as stock would run them: [micro-batch, rank, row]."""

    def __init__(self, rows: Rows, timing: Timing, coming_steps: Array, budget: int = 0, multiple: int = 1) -> None:
        """`multiple` is what upstream's collator pads the width of each micro-batch to."""
        self._rows, self._timing, self._layout, self._budget = rows, timing, timing.layout, budget
        self._multiple = multiple
        lengths = rows.lengths[coming_steps]
        if self._layout.padded:
            sequences = lengths.shape[-2] * lengths.shape[-1]
            tokens = padding.rounded_up(lengths.max((-1, -2)), multiple) * sequences
        else:
            tokens = padding.rounded_up(lengths.sum((-1, -2)), multiple)
        self._limits = self._peaks(tokens, (lengths.sum(-1) * rows.media[coming_steps]).sum(-1))
        self.largest = budget or int(self._limits[0, 0])

    def _peaks(self, tokens: Array, with_media: Array) -> Array:
        """From [..., micro-batch, rank], the most that so many micro-batches in a row hold: [kind, how many].

        The kinds are a rank's tokens, the mean of peers, which their experts get, and tokens of rows with media.
        """
        peers = self._layout.peers
        shared = tokens.reshape(*tokens.shape[:-1], -1, peers).sum(-1) / peers
        peaks = np.ones((3, self._layout.in_flight))
        for kind, held in enumerate((tokens, shared, with_media)):
            together = held = np.moveaxis(held, -2, 0)
            for earlier in range(peaks.shape[1]):
                peaks[kind, earlier] = max(1, together.max())
                together = together[1:] + held[: -1 - earlier] if len(together) > 1 else together
        return peaks

    def _judge(self, step: _Step, places: Array, limits: Array | None) -> tuple[Deal, Array]:
        """A deal that needs more than `limits` is not timed."""
        ranks, held = self._layout.ranks, np.bincount(places)
        tokens: Array
        work: Array
        if self._layout.padded:
            np.maximum.at(tokens := np.zeros(len(held)), places, step.tokens)
            np.maximum.at(work := np.zeros(len(held)), places, step.costs)
            tokens, work = tokens * held, work * held
        else:
            unpadded = np.bincount(places, step.tokens)
            tokens = padding.rounded_up(unpadded, self._multiple)
            work = np.bincount(places, step.costs) + TOKEN * (tokens - unpadded)
        peaks = self._peaks(tokens.reshape(-1, ranks), np.bincount(places, step.with_media).reshape(-1, ranks))
        if self._budget:
            excess = max(1, (tokens * (held > 1)).max() / self._budget)  # a longer row stands alone
        else:
            excess = 1 if limits is None else max(1, (peaks / limits).max())
        timed = excess == 1 or limits is None
        time = self._timing.of_a_step(work.reshape(-1, ranks), tokens.reshape(-1, ranks)) if timed else math.inf
        return Deal(excess, time, len(held) // ranks, step.order, places), peaks

    def _sorted(self, step: Array) -> _Step:
        lengths = self._rows.lengths[step.ravel()].astype(float)
        with_media = lengths.sum(1) * self._rows.media[step.ravel()]
        if self._layout.padded:
            lengths[:] = padding.rounded_up(lengths.max(1, keepdims=True), self._multiple)
        costs = self._timing.of_sequences(lengths).sum(1)
        order = np.argsort(-costs, kind='stable')
        return _Step(order, costs[order], lengths.sum(1)[order], with_media[order])

    def as_stock(self, step: Array) -> Deal:
        rows = self._sorted(step)
        return self._judge(rows, rows.order // step.shape[2], None)[0]

    def _candidates(self, rows: _Step, room: float) -> Iterator[dealing.Bins]:
        """With ever more micro-batches."""
        layout, launch, most = self._layout, self._timing.launch, len(rows.order) // self._layout.ranks
        # More micro-batches shrink the bubble and add launches. This is where the two break even.
        even = min(math.sqrt(layout.bubble * rows.costs.sum() / layout.ranks / launch), most)
        fewest = math.ceil(rows.tokens.clip(max=room).sum() / (room * layout.ranks))
        count = min(most, max(int(0.7 * even), fewest))
        for tries_left in reversed(range(MAX_TRIES)):
            if (count := layout.allowed(count if tries_left else most)) > most:  # a row in each meets any budget
                return
            if layout.padded:
                bins = dealing.padded(rows.costs, rows.tokens, layout, count, room, launch)
            else:
                bins = dealing.unpadded(rows.costs, layout, count)
            if not bins:
                return
            yield bins
            count = len(bins.lanes) // layout.ranks
            count += max(1, count // 4)

    def deal(self, step: Array) -> Deal:
        """It depends on nothing but the step. Stock's own deal is among those tried."""
        rows = self._sorted(step)
        best, peaks = self._judge(rows, rows.order // step.shape[2], None)
        limits, fastest, slower = np.maximum(self._limits, peaks), math.inf, 0
        room = self._budget or (limits[:2] / np.arange(1, limits.shape[1] + 1).clip(max=len(step))).min()
        for bins in self._candidates(rows, room):
            for places in bins.arrangements(self._layout):
                if (deal := self._judge(rows, places, limits)[0]).excess == 1:
                    break
            best = min(best, deal, key=lambda each: each[:2])
            slower, fastest = slower + (fastest <= deal.time < math.inf), min(fastest, deal.time)
            if slower > (self._layout.stages > 1):  # a pipeline's time does not rise evenly with the count
                break
        return best
