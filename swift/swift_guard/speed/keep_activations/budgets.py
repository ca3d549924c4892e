"""Tell how much memory the kept activations may take: a given size, or with `auto` what the job leaves free.

A budget is set for one window. A window lasts from the start of a pass until no pass is in flight. That is one
micro-batch without pipeline parallelism, and one step with it. Nothing is kept between windows, so the optimizer,
evaluations and saves never compete with kept activations.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from swift_guard.common import host_memory
from swift_guard.speed.keep_activations.allocator import Allocator
from swift_guard.speed.keep_activations.bounds import UpperBound
from swift_guard.speed.keep_activations.segments import Segment
from swift_guard.speed.keep_activations.shapes import Shape
from swift_guard.upstream import Model, Tensor

DEVICE_MARGIN = 0.1  # the fraction of a device's memory that `auto` leaves free
HOST_MARGIN = 0.5  # the fraction of a host's available memory that `auto` leaves free on CPU ranks
_ALLOCATOR_OVERHEAD = 1.15  # the caching allocator reserves this much per byte in use, as in the estimate of `plan`
_BYTES_PER_LOGIT = 12  # on a CPU: the logits, their softmax and their gradient, in fp32
_STAGE_BUFFERS = 4  # a stage's input and output for a pass in flight, twice because DPO also sends the reference's


@dataclasses.dataclass(frozen=True)
class Request:
    """The pass that opens a window."""

    shape: Shape
    segment_bytes: Sequence[float]  # what each of the pass's segments would hold
    in_flight: int  # the most passes that will be in flight at one time


class Budget:
    """A size that the user has given. The subclasses work the size out for each window."""

    def __init__(self, size: float = 0) -> None:
        self._size = size

    @property
    def is_ready(self) -> bool:
        """False while the budget is 0 because too little is known about the job."""
        return True

    def begin_step(self) -> None:
        """Prepare for a training step."""

    def end_step(self) -> None:
        """Note that a training step has ended."""

    def open_window(self, request: Request) -> float:
        """Return the bytes that all passes of a new window may hold at one time."""
        return self._size

    @contextmanager
    def forward_pass(self, block: Model, shape: Shape, hidden_states: Tensor) -> Iterator[None]:
        """Watch the forward pass of a block."""
        yield

    def close_window(self) -> None:
        """Note that the backward pass of the window's last pass has ended."""

    def make_room(self) -> None:
        """Prepare for an evaluation or a save."""


class HostBudget(Budget):
    """`auto` on CPU ranks: this rank's share of the memory that is available on the host."""

    def __init__(self, longest: Shape | None, logits_per_token: float, ranks: int) -> None:
        """`longest` is given if passes overlap on this rank. `ranks` is the number of the job's ranks on this host."""
        super().__init__()
        self._longest = longest
        self._logits_per_token = logits_per_token
        self._ranks = ranks

    def begin_step(self) -> None:
        self._size = host_memory.available_bytes() * (1 - HOST_MARGIN) / self._ranks

    def open_window(self, request: Request) -> float:
        # A CPU has no allocator with a peak, so the two largest needs are estimated: the loss, and one segment's
        # activations with their gradients.
        tokens = request.shape.tokens
        segment_bytes = max(request.segment_bytes)
        if self._longest:
            segment_bytes *= self._longest.tokens / tokens
            tokens = self._longest.tokens
        return self._size - tokens * self._logits_per_token * _BYTES_PER_LOGIT - 2 * segment_bytes


class DeviceBudget(Budget):
    """`auto` on an accelerator: the device's memory, less a margin and less what the job needs without keeping.

    That need is the allocator's peak in a probe, which is a window that keeps nothing. The peak is scaled up to the
    micro-batch at hand. Where passes overlap, a longer micro-batch can arrive while activations are kept, so the peak
    is scaled up to the longest micro-batch that the job's flags allow.
    """

    def __init__(self, allocator: Allocator, segments: Sequence[Segment], longest: Shape | None, share: float) -> None:
        """`longest` is given if passes overlap on this rank. `share` is the part of the free memory to use."""
        super().__init__()
        self._allocator = allocator
        self._segments = segments
        self._longest = longest
        self._share = share
        self._has_finished_a_step = False

        self._peak = UpperBound()  # of a window that keeps nothing, above what was allocated at its start
        self._held_by_block: dict[Model, UpperBound] = {}  # by a pass that keeps nothing, until its backward pass
        self._probed_magnitudes: set[int] = set()

        self._is_probe = False
        self._allocated_at_start = 0
        self._largest_in_probe: Shape | None = None

    @property
    def is_ready(self) -> bool:
        # The first step creates Adam's state and the buffers of the collectives. Those buffers are outside the
        # allocator, so they could not use memory that the allocator has cached.
        return self._has_finished_a_step

    def begin_step(self) -> None:
        self._size = self._allocator.capacity(DEVICE_MARGIN)

    def end_step(self) -> None:
        self._has_finished_a_step = True
        self._is_probe = False

    def open_window(self, request: Request) -> float:
        self._allocated_at_start = self._allocator.allocated()
        room = 0.0
        if self.is_ready:
            room = (self._size - self._allocated_at_start) / _ALLOCATOR_OVERHEAD - self._need(request)

        # A peak that was scaled from a very different length is too high. One probe per doubling corrects that.
        is_new_length = not self._longest and _magnitude(request.shape) not in self._probed_magnitudes
        self._is_probe = room <= 0 or (is_new_length and room < sum(request.segment_bytes))
        if not self._is_probe:
            return room * self._share
        self._largest_in_probe = None
        self._allocator.reset_peak()
        return 0

    def _need(self, request: Request) -> float:
        """Return the most bytes that the window allocates if it keeps nothing."""
        shape = self._longest or request.shape
        need = self._peak.at(shape.sizes)
        if self._longest:
            # The probe may have had only one long micro-batch in flight.
            held = [bound.at(shape.sizes) for bound in self._held_by_block.values()]
            need += request.in_flight * max(held, default=math.inf)
        # The probe may also have been lucky with the routing. Allow for one segment's experts and their gradients.
        experts = [segment.experts_bound(shape) for segment in self._segments]
        measured = [size for size in experts if math.isfinite(size)]
        return need + 2 * max(measured, default=0)

    @contextmanager
    def forward_pass(self, block: Model, shape: Shape, hidden_states: Tensor) -> Iterator[None]:
        if not self._is_probe:
            yield
            return
        if self._largest_in_probe is None or shape.tokens > self._largest_in_probe.tokens:
            self._largest_in_probe = shape
        buffer_bytes = _STAGE_BUFFERS * hidden_states.numel() * hidden_states.element_size()
        before = self._allocator.allocated()
        yield
        held = self._held_by_block.setdefault(block, UpperBound())
        held.add(shape.sizes, self._allocator.allocated() - before + buffer_bytes)

    def close_window(self) -> None:
        if self._is_probe and self._largest_in_probe:
            self._peak.add(self._largest_in_probe.sizes, self._allocator.peak() - self._allocated_at_start)
            self._probed_magnitudes.add(_magnitude(self._largest_in_probe))
        self._is_probe = False

    def make_room(self) -> None:
        # The first evaluation or save can open new collectives, whose buffers cannot use the allocator's cache.
        self._allocator.release_cache()


def _magnitude(shape: Shape) -> int:
    return int(shape.tokens).bit_length()
