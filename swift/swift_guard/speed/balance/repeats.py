"""Count the tokens that repeat a prefix in a micro-batch, from a few numbers per sample and without the tokens.

The two sequences of a pair have a prefix in common, which is their prompt. Different samples can have one too, such as
a system prompt or a list of tools. To describe those prefixes, a few samples serve as anchors, and each sample notes
the anchor with which it has most in common. A prefix that no anchor has is not seen. The counts are therefore never
higher than those of share-prefix.
"""

from dataclasses import dataclass

from swift_guard.upstream import Array, np


@dataclass(frozen=True)
class Repeats:
    """The lengths of the prefixes that samples have in common. Each is shorter than the sequences that have it."""

    in_pair: Array  # [sample]: the prefix of a pair's two sequences, or 0 if the sample is no pair
    anchor: Array  # [sample]: the first of the sorted anchors with which the sample has most in common
    with_anchor: Array  # [sample]: the prefix that all of the sample's sequences have in common with that anchor
    between_anchors: Array  # [anchor, anchor]

    @classmethod
    def from_lengths(cls, in_pair: Array, in_all_samples: Array | int = 0) -> 'Repeats':
        """Describe a dataset with at most one system prompt or list of tools.

        `in_pair` is each pair's common prefix, or zeros for other samples. `in_all_samples` is how many tokens of that
        one system prompt each sample begins with: an array, or one number for all samples.
        """
        anchor = np.zeros(len(in_pair), int)
        with_anchor = anchor + in_all_samples
        return cls(in_pair, anchor, with_anchor, np.array([[with_anchor.max()]]))

    def select(self, samples: Array) -> 'Repeats':
        """Return the description of only these samples, in this order."""
        return Repeats(self.in_pair[samples], self.anchor[samples], self.with_anchor[samples], self.between_anchors)

    def between(self, first: Array, second: Array | int) -> Array:
        """Return the length of the prefix that each of the first samples has in common with the second."""
        along_anchors = np.minimum(self.with_anchor[first], self.with_anchor[second])
        return np.minimum(along_anchors, self.between_anchors[self.anchor[first], self.anchor[second]])

    def prefix_order(self) -> Array:
        """Return an order of the samples in which those with a common prefix are neighbours."""
        return np.lexsort((self.with_anchor, self.anchor))

    def per_micro_batch(self, batch_of_sample: Array) -> Array:
        """Return the number of repeated tokens in each micro-batch."""
        order = np.lexsort((self.with_anchor, self.anchor, batch_of_sample))
        batches = batch_of_sample[order]
        follows_in_batch = batches[1:] == batches[:-1]
        repeated = self.in_pair[order].astype(float)
        repeated[1:] += self.between(order[1:], order[:-1]) * follows_in_batch
        return np.bincount(batches, repeated)

    def with_majority(self) -> Array:
        """Return how much of the prefix that most samples have, if there is one, each sample begins with."""
        order = self.prefix_order()
        if len(order) == 1:
            return np.zeros(1, int)
        # Samples with the same prefix are neighbours in this order. So a majority includes the sample in the middle.
        middle = order[len(order) // 2]
        lengths = self.between(np.arange(len(order)), middle)
        return lengths.clip(max=np.sort(lengths)[(len(order) - 1) // 2])
