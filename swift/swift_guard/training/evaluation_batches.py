"""Assign each validation sample to exactly one micro-batch.

Evaluation proceeds in rounds. In a round, every data-parallel rank runs one micro-batch, because the ranks call
collectives together. A rank that has no samples left runs a filler sample, whose result is then ignored. For example,
with 5 samples, 2 ranks and a micro-batch size of 2:

               rank 0    rank 1
    round 0    0, 1      2, 3
    round 1    4         filler
"""

import itertools
import math
import pickle
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swift_guard.upstream import Batch, Dataset

FILLER_INDEX = 0  # The index of the sample that serves as the filler.
Round = list[range]  # For each data-parallel rank, the indices of its samples. An empty range means the filler.


class BatchInfo(NamedTuple):
    """What the loss function needs to know about the current micro-batch."""

    num_samples: int  # 0 for a filler batch.
    num_active_ranks: int  # The ranks that have real samples in this round. They are always the lowest ranks.


class StreamedSamples(NamedTuple):
    """The part of a validation stream that one rank keeps in memory."""

    pickled_by_index: dict[int, bytes]
    total: int  # The number of samples on all ranks together.


def assign_samples(num_samples: int, micro_batch_size: int, num_ranks: int, *, no_filler: bool = False) -> list[Round]:
    """Split the sample indices, in order, into rounds of one micro-batch per rank.

    Use `no_filler` for a loss that compares a sample with the samples of other ranks, where a filler would change the
    result. The last micro-batches may then be larger than `micro_batch_size`. With fewer samples than ranks, a filler
    cannot be avoided.
    """
    num_rounds = math.ceil(num_samples / (micro_batch_size * num_ranks))
    sizes = []
    remaining = num_samples
    for _ in range(num_rounds * num_ranks):
        size = min(micro_batch_size, remaining)
        sizes.append(size)
        remaining -= size

    if no_filler and num_samples >= num_ranks and 0 in sizes:
        sizes = _spread_last_round(sizes, num_ranks)

    boundaries = itertools.accumulate(sizes, initial=0)
    batches = [range(start, stop) for start, stop in itertools.pairwise(boundaries)]
    return [batches[first : first + num_ranks] for first in range(0, len(batches), num_ranks)]


def _spread_last_round(sizes: list[int], num_ranks: int) -> list[int]:
    """Return the micro-batch sizes with the last round's samples spread evenly, so that no micro-batch is empty."""
    num_replaced = num_ranks
    if sum(sizes[-num_ranks:]) < num_ranks:
        # The last round has too few samples for all ranks, so merge it with the round before it.
        num_replaced = 2 * num_ranks
    num_samples = sum(sizes[-num_replaced:])
    last_round = [len(range(rank, num_samples, num_ranks)) for rank in range(num_ranks)]
    return sizes[:-num_replaced] + last_round


def describe_batches(rounds: list[Round], rank: int) -> list[BatchInfo]:
    """Return the `BatchInfo` of each micro-batch that this rank runs."""
    infos = []
    for batches in rounds:
        non_empty_batches = [batch for batch in batches if batch]
        infos.append(BatchInfo(num_samples=len(batches[rank]), num_active_ranks=len(non_empty_batches)))
    return infos


def read_stream(
    stream: Iterable[object], limit: int, micro_batch_size: int, rank: int, num_ranks: int
) -> StreamedSamples:
    """Read at most `limit` validation samples, and keep those that `assign_samples` gives to this rank.

    Also keep the filler: the sample that a rank runs when it has no samples left, and whose result is ignored.
    """
    pickled_by_index = {}
    total = 0
    for index, sample in enumerate(itertools.islice(stream, limit)):
        assigned_rank = (index // micro_batch_size) % num_ranks
        if index == FILLER_INDEX or assigned_rank == rank:
            pickled_by_index[index] = pickle.dumps(sample)
        total += 1
    return StreamedSamples(pickled_by_index, total)


class PickledDataset:
    """A dataset that returns a new copy of a sample each time, because collators change the samples that they get."""

    def __init__(self, pickled_by_index: dict[int, bytes]) -> None:
        self._pickled_by_index = pickled_by_index

    def __getitem__(self, index: int) -> object:
        return pickle.loads(self._pickled_by_index[index])


class RepeatableDataset:
    """A view of a dataset that returns the same sample for an index in every evaluation.

    When a sample fails to encode, upstream's `LazyLLMDataset` returns the next sample of a shuffled list instead.
    `_idx` is its position in that list. This view resets the position, so the replacement depends on the index alone.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> object:
        if hasattr(self._dataset, '_idx'):
            self._dataset._idx = index
        return self._dataset[index]


class ValidationIterator:
    """An endless iterator of validation batches. Each evaluation takes exactly one pass over them."""

    current: BatchInfo  # Describes the batch that was returned last.

    def __init__(self, endless_batches: Iterable[Batch], infos: list[BatchInfo]) -> None:
        self._batches_with_info = zip(endless_batches, itertools.cycle(infos))

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        batch, self.current = next(self._batches_with_info)
        return batch
