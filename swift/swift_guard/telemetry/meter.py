"""Count one rank's tokens and seconds, step by step.

Batches are counted on the host as they leave the data loader, so counting adds no device sync.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from swift_guard.common import prefixes
from swift_guard.common.arithmetic import ModelFlops
from swift_guard.upstream import IGNORE_INDEX, Batch, np, torch

# The kinds of pauses between two steps. The first two are also the names of events in the timeline.
SAVE = 'save'
EVALUATION = 'evaluation'
LOG = 'log'


@dataclass
class Counts:
    """One rank's work and time in one step, or their sums over several steps."""

    micro_batches: float = 0
    tokens: float = 0  # without padding
    supervised: float = 0  # the tokens that count towards the loss
    positions: float = 0  # tokens and padding
    attention: float = 0  # the FLOPs of attention in the forward pass
    data_wait: float = 0  # the seconds spent waiting for batches
    seconds: float = 0  # since the end of the previous step, without saves and evaluations
    between_steps: float = 0  # the part of `seconds` that is in neither the step itself nor logging
    repeated: float = 0  # the tokens that repeat a prefix within their padding-free micro-batch
    shared: float = 0  # those of the repeated tokens that share-prefix leaves out of the decoder

    @property
    def distinct_positions(self) -> float:
        """Return the positions for which the decoder computes its matrix products."""
        return self.positions - self.shared

    def add(self, other: 'Counts') -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def minus(self, other: 'Counts') -> 'Counts':
        differences = {name: value - getattr(other, name) for name, value in vars(self).items()}
        return Counts(**differences)

    def copy(self) -> 'Counts':
        return replace(self)


@dataclass
class _PauseTotals:
    """The totals since the launch for one kind of pause between steps: saves, evaluations or logs."""

    count: int = 0
    seconds: float = 0.0


class Meter:
    """Measures the steps of one rank, and the pauses between them."""

    def __init__(self, model: ModelFlops, *, padding_free: bool, shares_in_multiples_of: int | None) -> None:
        """Create a meter. `shares_in_multiples_of` is None unless the job shares prefixes."""
        self.model = model
        self._padding_free = padding_free
        self._shares_in_multiples_of = shares_in_multiples_of
        self.is_in_step = False
        self.step = Counts()  # the current step or, between steps, the last one
        self.since_launch = Counts()
        self.steps_done = 0
        self.steps_logged = 0
        self._last_step_end = time.perf_counter()
        self._seconds_after_first_step = 0.0
        self._pause_totals: dict[str, _PauseTotals] = {}
        self._paused_since_last_step: dict[str, float] = {}  # seconds, by kind

    def count_batch(self, batch: Batch) -> None:
        """Add one micro-batch to the current step."""
        self.step.micro_batches += 1
        # Upstream's collator lists each sequence's length. Rollout batches lack that list, and are on the device.
        if not isinstance(batch, dict):
            return
        lengths = batch.get('seq_lens')
        if not isinstance(lengths, list):
            return

        tokens = sum(lengths)
        input_ids = batch.get('input_ids')
        self.step.tokens += tokens
        self.step.positions += tokens if input_ids is None else input_ids.numel()
        self.step.attention += float(self.model.attention(np.array(lengths, float)).sum())
        if self._padding_free:
            self._count_repeats(batch)

        # Classification and regression tasks have other labels than token ids of the shape [sample, position].
        labels = batch.get('labels')
        if torch.is_tensor(labels) and labels.is_cpu and labels.ndim == 2 and not labels.is_floating_point():
            predicted = labels.numpy()[:, 1:]  # nothing predicts the first token
            self.step.supervised += int((predicted != IGNORE_INDEX).sum())

    def _count_repeats(self, batch: Batch) -> None:
        """Add the repeated and the shared tokens of a padding-free micro-batch. A batch with media has none."""
        sequences = prefixes.sequences_of(batch)
        # Padding follows the last sequence and, under context parallelism, each sequence.
        unpadded = [tokens[:length] for tokens, length in zip(sequences, batch['seq_lens'], strict=False)]
        self.step.repeated += sum(prefixes.repeated_lengths(unpadded))
        if self._shares_in_multiples_of is None:
            return
        # share-prefix does not leave out every repeated token, so ask for the map that it uses.
        token_map = prefixes.map_tokens(sequences, self._shares_in_multiples_of)
        if token_map:
            self.step.shared += token_map.packed_tokens - token_map.distinct_tokens

    @contextmanager
    def measure_step(self) -> Iterator[None]:
        """Measure the block as one training step."""
        self.step = Counts()
        self.is_in_step = True
        start = time.perf_counter()
        try:
            yield
        finally:
            self.is_in_step = False
        end = time.perf_counter()

        # Logging counts towards the step's time. Saves and evaluations do not.
        paused = sum(self._paused_since_last_step.values())
        self.step.seconds = end - self._last_step_end - paused + self._paused_since_last_step.get(LOG, 0)
        self.step.between_steps = start - self._last_step_end - paused
        if self.steps_done:
            self._seconds_after_first_step += self.step.seconds
        self.since_launch.add(self.step)

        self._last_step_end = end
        self._paused_since_last_step = {}
        self.steps_done += 1

    @contextmanager
    def measure_pause(self, kind: str) -> Iterator[None]:
        """Measure the block as a pause between steps: `SAVE`, `EVALUATION` or `LOG`."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self._paused_since_last_step[kind] = self._paused_since_last_step.get(kind, 0) + seconds
        totals = self._pause_totals.setdefault(kind, _PauseTotals())
        totals.count += 1
        totals.seconds += seconds

    def estimate_seconds(self, steps: int, pauses: dict[str, int]) -> float:
        """Estimate the time of this many steps, and of this many pauses of each kind, from their means so far.

        The first step compiles kernels, so it is used only while it is the only step. A kind of pause that has not
        happened yet counts as 0.
        """
        step_seconds = self.step.seconds
        if self.steps_done > 1:
            step_seconds = self._seconds_after_first_step / (self.steps_done - 1)

        pause_seconds = 0.0
        for kind, totals in self._pause_totals.items():
            pause_seconds += pauses.get(kind, 0) * totals.seconds / totals.count
        return steps * step_seconds + pause_seconds
