"""Compute the padding that upstream's collator adds. Padding takes memory and time, as tokens do."""

from typing import TypeVar

from swift_guard.upstream import Arguments, Array, swift

Tokens = TypeVar('Tokens', int, Array)


def rounded_up(tokens: Tokens, multiple: int) -> Tokens:
    """Round a number of tokens, or an array of them, up to a multiple."""
    return tokens + (-tokens % multiple)


def sequence_multiple(context_parallel_size: int) -> int:
    """Return the multiple to which each sequence is padded. Context parallelism gives each rank two chunks of it."""
    return 2 * context_parallel_size if context_parallel_size > 1 else 1


def micro_batch_multiple(args: Arguments) -> int:
    """Return the multiple to which a micro-batch's width is padded, as for sequence parallelism and FP8.

    The width is the longest sequence in a padded micro-batch, and the sum of all sequences in a padding-free one.
    """
    return swift.megatron.utils.get_padding_to(args) or 1
