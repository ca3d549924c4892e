"""Describe a micro-batch by the sizes on which its memory depends. Nothing here reads from the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from swift_guard import settings
from swift_guard.common import run_state
from swift_guard.upstream import Config, Model, PackedSeqParams, Tensor, Trainer

_DELTA_RULE_CHUNK = 64  # linear attention fills each sequence up to a multiple of this many tokens
_NO_TOKENS = 1e-6  # stands for 0, because `UpperBound` divides by the sizes
_LINEAR_MEMORY_BACKENDS = ('flash', 'fused')  # values of --attention_backend that never store the attention scores


@dataclass(frozen=True)
class Shape:
    """One micro-batch, as one rank sees it."""

    tokens: float  # those that this rank's layers get, after sequence and context parallelism
    sizes: tuple[float, ...]  # for `UpperBound`
    peer_tokens: float  # the most tokens of any rank that sends tokens to this rank's experts


class Shapes:
    """Builds the shapes of one job. Sizes that its kernels do not depend on are left out, which tightens the bounds."""

    def __init__(self, trainer: Trainer, blocks: Sequence[Model]) -> None:
        self._trainer = trainer
        self._split = _ranks_per_sequence(trainer.config)
        backend = trainer.config.attention_backend.name
        self._may_be_quadratic = settings.portable_kernels() or backend not in _LINEAR_MEMORY_BACKENDS
        self._has_chunks = any(_has_linear_attention(block) for block in blocks)

    def of(self, hidden_states: Tensor, packed: PackedSeqParams | None) -> Shape | None:
        """Return the shape of a block's input, or None if the lengths are known only on the device.

        `packed` describes the sequences as attention sees them. With shared prefixes, `hidden_states` has fewer tokens.
        """
        row_tokens, rows = hidden_states.shape[:2]
        tokens = row_tokens * rows
        if packed is None:
            return self._build(tokens, [row_tokens * self._split] * rows, is_packed=False)
        boundaries = run_state.notes_of(packed.cu_seqlens_q).host_copy
        if boundaries is None:
            return None
        return self._build(tokens, boundaries.diff().tolist(), is_packed=True)

    def longest(self) -> Shape:
        """Return the shape of the largest micro-batch that the job's flags allow."""
        args = self._trainer.args
        sequences = args.micro_batch_size
        # A preference pair has two sequences. The length of a pack already counts both.
        if args.rlhf_type in ('dpo', 'rm') and not args.packing:
            sequences *= 2
        balanced_run = run_state.of(self._trainer).balance
        if balanced_run:
            sequences = max(sequences, math.ceil(balanced_run.max_micro_batch_tokens / args.seq_length))
        tokens = sequences * args.seq_length / self._split
        return self._build(tokens, [args.seq_length] * sequences, is_packed=args.padding_free)

    def _build(self, tokens: float, lengths: list[int], *, is_packed: bool) -> Shape:
        longest = max(lengths)
        # With shared prefixes, attention saves copies of its inputs that an ordinary micro-batch does not have.
        restored_tokens = _NO_TOKENS
        if math.ceil(tokens * self._split) < sum(lengths):
            restored_tokens = sum(lengths)
        sizes = [tokens, sum(lengths), restored_tokens]
        if not is_packed:
            sizes.append(longest)  # all rows share one table of rotary embeddings
        if self._has_chunks:
            sizes.append(sum(math.ceil(length / _DELTA_RULE_CHUNK) for length in lengths))
        if self._may_be_quadratic:
            sizes.append(sum(length**2 for length in lengths))
            # Transformer Engine's unfused attention pads packed sequences to the longest one.
            sizes += [len(lengths) * longest, len(lengths) * longest**2, longest**2]
        return Shape(tokens, tuple(sizes), peer_tokens=tokens)


def _ranks_per_sequence(config: Config) -> int:
    """Return the number of ranks among which the tokens of a block's input are divided."""
    ranks = config.context_parallel_size
    if config.sequence_parallel:
        ranks *= config.tensor_model_parallel_size
    return ranks


def _has_linear_attention(block: Model) -> bool:
    """Return whether a layer has the short convolution that precedes every kind of linear attention."""
    return any(name.endswith('conv1d') for name, _ in block.named_modules())
