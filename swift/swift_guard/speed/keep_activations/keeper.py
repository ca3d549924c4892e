"""Share the budget among the passes in flight, and decide which segments of each pass keep their activations.

A pass keeps its first segments, and recomputes the others. A segment is kept only if its upper bound fits, so the
budget holds for any lengths and any routing. With expert parallelism that bound assumes the worst routing, and is far
too high. So the ranks first agree on the segments that are certain to fit, run them, count the tokens that the experts
really got, and then agree on further segments for the memory that is left.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from swift_guard.common import run_state
from swift_guard.run.kept_activations import Spending
from swift_guard.speed.keep_activations import graph
from swift_guard.speed.keep_activations.allocator import Allocator
from swift_guard.speed.keep_activations.budgets import Budget, Request
from swift_guard.speed.keep_activations.peers import Peers
from swift_guard.speed.keep_activations.segments import Segment, SegmentCall, expert_peers
from swift_guard.speed.keep_activations.shapes import Shape, Shapes
from swift_guard.upstream import Config, Model, Original, PackedSeqParams, Tensor, Trainer, mpu, torch

Outputs = tuple[Any, ...]
# Calls `SegmentCall.record`, and keeps an error in the measurement away from the job.
Recorder = Callable[[SegmentCall, Outputs, Outputs], None]


def most_in_flight(config: Config) -> int:
    """Return the most passes that wait for their backward pass on this rank, in Megatron's pipeline schedules."""
    stages = config.pipeline_model_parallel_size
    later_stages = stages - mpu.get_pipeline_model_parallel_rank() - 1
    chunks = config.virtual_pipeline_model_parallel_size or 1
    if chunks == 1:
        return later_stages + 1
    group_size = config.microbatch_group_size_per_vp_stage or stages
    return 2 * later_stages + (chunks - 1) * group_size + 1


@dataclasses.dataclass(eq=False)
class Keeper:
    """One trainer's budget, and the passes that spend it."""

    trainer: Trainer
    segments_by_block: dict[Model, list[Segment]]
    shapes: Shapes
    budget: Budget
    spending: Spending
    peers: Peers
    allocator: Allocator | None
    record: Recorder

    # Totals since this launch began.
    steps: int = 0
    kept_layers: int = 0
    recomputed_layers: int = 0
    most_held_bytes: float = 0

    _passes: list['Pass'] = dataclasses.field(default_factory=list)  # those in flight
    _window_bytes: float = 0
    _packed: PackedSeqParams | None = None

    @property
    def routing_varies(self) -> bool:
        """Whether the tokens of a rank's experts depend on other ranks. The answer is the same on all ranks."""
        return expert_peers(self.trainer.config) > 1

    @contextmanager
    def step(self) -> Iterator[None]:
        """Make the blocks ask this keeper during one training step."""
        self.budget.begin_step()
        with ExitStack() as stack:
            for block in self.segments_by_block:
                state = run_state.of(block)
                state.keeper = self
                stack.callback(setattr, state, 'keeper', None)
                stack.enter_context(block.register_forward_pre_hook(self._note_sequences, with_kwargs=True))
            # A pass whose output was not used for the loss has had no backward pass.
            stack.callback(self._passes.clear)
            yield
        self._packed = None
        self.budget.end_step()
        self.steps += 1

    def _note_sequences(self, block: Model, args: Outputs, kwargs: dict[str, Any]) -> None:
        """Note the sequences as attention will see them, before share-prefix replaces them with the distinct tokens."""
        self._packed = kwargs.get('packed_seq_params')

    @contextmanager
    def forward_pass(self, block: Model, hidden_states: Tensor) -> Iterator['Pass']:
        """Begin a pass, and yield it for the block's forward pass. All peers must call this."""
        segments = self.segments_by_block[block]
        shape = self.shapes.of(hidden_states, self._packed)
        if self.routing_varies:
            peer_tokens = self.peers.most(hidden_states.shape[0] * hidden_states.shape[1])
            if shape:
                shape = dataclasses.replace(shape, peer_tokens=peer_tokens)
        if shape is None:
            yield Pass(self, segments, None, [math.inf] * len(segments), allowance=0)
            return

        bounds = [segment.bound(shape) for segment in segments]
        new_pass = Pass(self, segments, shape, bounds, self._allowance(shape, bounds))
        self._passes.append(new_pass)
        # The gradient of the block's input is computed last, when the segments have released their activations.
        if hidden_states.requires_grad:
            hidden_states.register_hook(lambda gradient: self._end(new_pass))
        with self.budget.forward_pass(block, shape, hidden_states):
            yield new_pass
        self.most_held_bytes = max(self.most_held_bytes, self._held_bytes())

    def _held_bytes(self) -> float:
        return sum(each.held_bytes for each in self._passes)

    def _allowance(self, shape: Shape, bounds: list[float]) -> float:
        """Return the bytes that a new pass may hold: an even share of what is free, among the passes still to come."""
        passes_in_step = self.trainer.args.num_microbatches * len(self.segments_by_block)
        in_flight = min(most_in_flight(self.trainer.config), passes_in_step)
        if not self._passes:
            budget_bytes = self.budget.open_window(Request(shape, bounds, in_flight))
            self._window_bytes = self.spending.share * max(0, budget_bytes)
        free = self._window_bytes - self._held_bytes()
        return free / max(1, in_flight - len(self._passes))

    def _end(self, finished: 'Pass') -> None:
        if finished not in self._passes:
            return
        self._passes.remove(finished)
        if not self._passes:
            self.budget.close_window()


class Pass:
    """One micro-batch's way through one block. Without a shape, nothing is kept, but the peers still get an answer."""

    def __init__(
        self, keeper: Keeper, segments: Sequence[Segment], shape: Shape | None, bounds: list[float], allowance: float
    ) -> None:
        self.held_bytes = 0.0
        self._keeper = keeper
        self._segments = segments
        self.shape = shape
        self._bounds = bounds
        self._allowance = allowance
        # If everything fits even by the loose bounds, tighter bounds would gain nothing.
        self._is_short_of_memory = sum(bounds) > allowance
        self._next_index = 0
        self._agreed_count = 0  # the peers keep the segments before this index
        self._may_agree = True

    def run_segment(self, function: Original[Outputs], inputs: Outputs, checkpoint: Original[Outputs]) -> Outputs:
        """Run the next segment. `checkpoint(function)` runs it as upstream does, to be recomputed later."""
        index = self._next_index
        self._next_index += 1
        keeps = self._keeps(index)
        if self.shape is None or index >= len(self._segments):
            return checkpoint(function)

        segment = self._segments[index]
        measures = self._is_short_of_memory and segment.needs_measurement(self.shape)
        call = SegmentCall(segment, self.shape, self._keeper.allocator, measures)
        if keeps:
            outputs = self._run_watched(call, function, inputs)
            self.held_bytes += min(self._bounds[index], call.held_bytes())
            self._keeper.kept_layers += len(segment.layers)
            return outputs

        self._keeper.recomputed_layers += len(segment.layers)
        if not measures:
            return checkpoint(function)

        def measured_in_recomputation(*detached_inputs: object) -> Outputs:
            if not torch.is_grad_enabled():
                return function(*detached_inputs)
            return self._run_watched(call, function, detached_inputs)

        return checkpoint(measured_in_recomputation)

    def _keeps(self, index: int) -> bool:
        """Return whether to keep this segment. Whether the peers are asked depends only on what they have agreed."""
        if index == self._agreed_count and self._may_agree:
            count = self._keeper.peers.least(self._count_that_fit(index))
            self._agreed_count += count
            self._may_agree = count > 0 and self._keeper.routing_varies
        return index < self._agreed_count

    def _count_that_fit(self, first_index: int) -> int:
        """Return how many segments, from this one on, are certain to fit in the rest of the allowance."""
        free = self._allowance - self.held_bytes
        count = 0
        for bound in self._bounds[first_index:]:
            free -= bound
            if free < 0:
                break
            count += 1
        return count

    def _run_watched(self, call: SegmentCall, function: Original[Outputs], inputs: Outputs) -> Outputs:
        input_nodes = graph.nodes_of(inputs)
        with call.watching():
            outputs = function(*inputs)
        if call.measures:
            self._keeper.record(call, input_nodes, graph.nodes_of(outputs))
        return outputs
