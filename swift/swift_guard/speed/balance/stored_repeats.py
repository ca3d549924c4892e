"""Find the prefixes that samples have in common, from the tokens that tokenise-once has stored.

Nothing is tokenised here. Each rank reads only its own part of the dataset, and the ranks then exchange three numbers
per sample. All ranks therefore plan with the same numbers, and those do not depend on how many ranks there are.
"""

import bisect
import random
import zlib
from collections.abc import Callable, Iterable

from swift_guard.cluster import identity
from swift_guard.cluster.barrier import all_gather_objects
from swift_guard.common.prefixes import common_length
from swift_guard.speed.balance.repeats import Repeats
from swift_guard.upstream import Array, Dataset, Row, np

# A prefix that 1% of the samples have is among this many random samples in 99% of all datasets.
ANCHORS = 512


def _shareable_part(sample: Row | None) -> Array:
    """Return the tokens that all of a sample's sequences begin with. A sequence never shares its last token."""
    if not sample:
        return np.zeros(0, np.int32)
    if 'input_ids' in sample:
        return np.array(sample['input_ids'][:-1], np.int32)
    chosen = np.array(sample['chosen_input_ids'][:-1], np.int32)
    rejected = np.array(sample['rejected_input_ids'][:-1], np.int32)
    return chosen[: common_length(chosen, rejected)]


class Anchors:
    """A few samples of a dataset, with which all samples are compared."""

    def __init__(self, read_sample: Callable[[int], Row | None], sample_count: int, count: int = ANCHORS) -> None:
        """Choose the anchors. `read_sample` returns an encoded sample, or None if its tokens are not known."""
        self._read_sample = read_sample
        # Evenly spaced samples could miss a prefix in a dataset that alternates between its sources.
        indices = random.Random(0).sample(range(sample_count), min(count, sample_count))
        self._keys = sorted({_shareable_part(read_sample(index)).tobytes() for index in indices})
        self._tokens = [np.frombuffer(key, np.int32) for key in self._keys]

    def checksum(self) -> int:
        return zlib.crc32(repr([zlib.crc32(key) for key in self._keys]).encode())

    def compare(self, indices: Iterable[int]) -> Array:
        """Return one row for each of these samples, with its `in_pair`, `anchor` and `with_anchor` in `Repeats`."""
        rows = []
        for index in indices:
            sample = self._read_sample(index)
            tokens = _shareable_part(sample)
            in_pair = 0
            if sample and 'input_ids' not in sample:
                in_pair = len(tokens)

            # The anchor with the longest common prefix is next to the sample in sorted order.
            position = bisect.bisect_left(self._keys, tokens.tobytes())
            neighbours = self._tokens[max(0, position - 1) : position + 1]
            length = max(common_length(tokens, neighbour) for neighbour in neighbours)
            first_with_prefix = bisect.bisect_left(self._keys, tokens[:length].tobytes())
            rows.append((in_pair, first_with_prefix, length))
        return np.array(rows, np.int32).reshape(-1, 3)

    def repeats(self, comparisons: Array) -> Repeats:
        """Return the description of the samples for which `compare` has returned these rows."""
        with_next = list(map(common_length, self._tokens, self._tokens[1:]))
        between_anchors = np.diag([len(tokens) for tokens in self._tokens])
        for index in range(len(with_next)):
            # Two sorted sequences have as much in common as the least similar neighbours between them.
            with_later = np.minimum.accumulate(with_next[index:])
            between_anchors[index, index + 1 :] = with_later
            between_anchors[index + 1 :, index] = with_later
        in_pair, anchor, with_anchor = comparisons.T
        return Repeats(in_pair, anchor, with_anchor, between_anchors)


def read_on_all_ranks(dataset: Dataset) -> Repeats | None:
    """Return the prefixes of a dataset that has the same length on all ranks. Every rank must call this.

    Return None if no tokens are stored, or if the ranks do not have the same ones.
    """
    read_sample = getattr(dataset, 'stored_sample', lambda index: None)
    anchors = Anchors(read_sample, len(dataset))
    start = len(dataset) * identity.rank() // identity.world_size()
    end = len(dataset) * (identity.rank() + 1) // identity.world_size()
    answers = all_gather_objects((anchors.checksum(), anchors.compare(range(start, end))))

    checksums = {checksum for checksum, _ in answers}
    comparisons = np.concatenate([part for _, part in answers])
    if len(checksums) > 1 or not comparisons.any():
        return None
    return anchors.repeats(comparisons)
