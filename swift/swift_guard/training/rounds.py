"""Deal the validation rows so that each is scored once, while every rank runs the same number of micro-batches."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swift_guard.upstream import Batch, Dataset

FILLER = 0  # the row that a rank with nothing left to score runs, and that then counts for nothing
Round = list[range]  # one micro-batch for each data-parallel rank


class Share(NamedTuple):
    """Of one micro-batch."""

    rows: int
    busy_ranks: int  # the first so many ranks have rows in this round


def deal(rows: int, size: int, ranks: int, *, no_filler: bool = False) -> list[Round]:
    """`no_filler` lets the last micro-batches grow, for losses that compare a row with those of other ranks."""
    counts = [min(size, max(0, rows - start)) for start in range(0, rows + -rows % (size * ranks), size)]
    if no_filler and rows >= ranks and 0 in counts:
        last = ranks if sum(counts[-ranks:]) >= ranks else 2 * ranks
        left = sum(counts[-last:])
        counts[-last:] = [len(range(rank, left, ranks)) for rank in range(ranks)]
    batches = [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def own_rows(stream: Iterable[object], limit: int, size: int, rank: int, ranks: int) -> tuple[dict[int, bytes], int]:
    """This rank's rows among the first of a stream, and how many those are."""
    kept, count = {}, 0
    for count, row in enumerate(itertools.islice(stream, limit), 1):
        if count - 1 == FILLER or (count - 1) // size % ranks == rank:
            kept[count - 1] = pickle.dumps(row)
    return kept, count


class Kept:
    """Collators change the rows that they are given, so each evaluation gets copies."""

    def __init__(self, rows: dict[int, bytes]) -> None:
        self._rows = rows

    def __getitem__(self, index: int) -> object:
        return pickle.loads(self._rows[index])


class Steady:
    """A lazy dataset answers for a row that fails with the next of a shuffled list. This picks the same each time."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> object:
        if hasattr(self._dataset, '_idx'):
            self._dataset._idx = index
        return self._dataset[index]


class Batches:
    """Starts again at each evaluation, and knows the share of the batch that it gave last."""

    share: Share

    def __init__(self, endless_batches: Iterable[Batch], shares: list[Share]) -> None:
        self._pairs = zip(endless_batches, itertools.cycle(shares))

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        batch, self.share = next(self._pairs)
        return batch
