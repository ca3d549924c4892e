"""Count a rank's tokens and seconds, step by step. Batches are counted on the host, as they leave the loader."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from swift_guard.common.arithmetic import Arithmetic
from swift_guard.upstream import IGNORE_INDEX, Batch, np, torch

SAVE, EVALUATION, LOG = 'save', 'evaluation', 'log'


@dataclass
class Counts:
    micro_batches: float = 0
    tokens: float = 0
    supervised: float = 0
    positions: float = 0  # tokens and padding
    attention: float = 0  # operations in the forward pass
    data_wait: float = 0
    seconds: float = 0  # from the end of the step before, without saves and evaluations
    outside: float = 0  # of those, in neither the step itself nor its logging

    def add(self, other: 'Counts') -> None:
        vars(self).update({name: value + getattr(other, name) for name, value in vars(self).items()})

    def minus(self, other: 'Counts') -> 'Counts':
        return Counts(**{name: value - getattr(other, name) for name, value in vars(self).items()})

    def copy(self) -> 'Counts':
        return replace(self)


class Meter:
    def __init__(self, model: Arithmetic) -> None:
        self.model, self.in_a_step, self.steps = model, False, 0
        self.step = Counts()
        self.since_launch = Counts()
        self.steps_logged = 0
        self._last_end, self._later_steps = time.perf_counter(), 0.0
        self._pauses: dict[str, tuple[int, float]] = {}  # by kind: how many, and their seconds
        self._paused: dict[str, float] = {}  # since the last step

    def count(self, batch: Batch) -> None:
        """Add one micro-batch to the current step."""
        self.step.micro_batches += 1
        # Upstream's collator lists each sequence's length. Rollouts come another way, and are on the device.
        lengths = batch.get('seq_lens') if isinstance(batch, dict) else None
        if not isinstance(lengths, list):
            return
        tokens = batch.get('input_ids')
        labels = batch.get('labels')
        self.step.tokens += sum(lengths)
        self.step.positions += sum(lengths) if tokens is None else tokens.numel()
        self.step.attention += float(self.model.attention(np.array(lengths, float)).sum())
        if torch.is_tensor(labels) and labels.is_cpu and labels.ndim == 2 and not labels.is_floating_point():
            self.step.supervised += int((labels.numpy()[:, 1:] != IGNORE_INDEX).sum())

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.step, self.in_a_step, start = Counts(), True, time.perf_counter()
        try:
            yield
        finally:
            self.in_a_step = False
        now, paused = time.perf_counter(), sum(self._paused.values())
        self.step.seconds = now - self._last_end - paused + self._paused.get(LOG, 0)
        self.step.outside = start - self._last_end - paused
        self._later_steps += self.step.seconds * bool(self.steps)
        self.since_launch.add(self.step)
        self._last_end, self._paused, self.steps = now, {}, self.steps + 1

    @contextmanager
    def pause(self, kind: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self._paused[kind] = self._paused.get(kind, 0) + seconds
        count, spent = self._pauses.get(kind, (0, 0.0))
        self._pauses[kind] = count + 1, spent + seconds

    def seconds_for(self, steps: int, pauses: dict[str, int]) -> float:
        """The first step, which compiles, counts only while it is the only one. A kind not yet seen counts as 0."""
        step = self._later_steps / (self.steps - 1) if self.steps > 1 else self.step.seconds
        return steps * step + sum(pauses.get(kind, 0) * spent / count for kind, (count, spent) in self._pauses.items())
