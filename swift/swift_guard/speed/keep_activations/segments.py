"""Predict and measure the memory that a segment holds if it keeps its activations.

A recomputation builds the same graph as a forward pass that keeps its activations. A segment is therefore first
measured while it is recomputed, at no risk. Each segment has its own measurements, so the layers may be of any kinds.

The experts are measured apart from the rest, because their memory follows the tokens that they receive.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from swift_guard.speed.keep_activations import graph
from swift_guard.speed.keep_activations.allocator import Allocator
from swift_guard.speed.keep_activations.bounds import UpperBound
from swift_guard.speed.keep_activations.shapes import Shape
from swift_guard.upstream import Config, Model

# The dispatcher saves a few indices for each received token, outside the experts' module.
_INDEX_BYTES_PER_ROW = 32
# FP8 and FP4 kernels fill each expert's tokens up to a multiple of at most this number.
_QUANTIZED_ROW_MULTIPLE = 256


class Experts:
    """This rank's experts in one layer. A row is one token for one expert."""

    def __init__(self, moe_layer: Model) -> None:
        self.module = moe_layer.experts
        self.memory = UpperBound()
        self._config = moe_layer.config
        self._count = moe_layer.num_local_experts

    def most_rows(self, shape: Shape) -> float:
        """Return the rows that these experts receive if every token of every peer prefers them."""
        config = self._config
        rows_per_peer = shape.peer_tokens * min(config.moe_router_topk, self._count)
        if config.moe_pad_expert_input_to_capacity and config.moe_expert_capacity_factor:
            even_share = shape.peer_tokens * config.moe_router_topk / config.num_moe_experts
            rows_per_peer = self._count * math.ceil(even_share * config.moe_expert_capacity_factor)
        return rows_per_peer * expert_peers(config)

    def bound(self, rows: float) -> float:
        """Return the most bytes that these experts hold for this many rows."""
        if self._config.fp8 or getattr(self._config, 'fp4', None):
            rows += self._count * _QUANTIZED_ROW_MULTIPLE
        return self.memory.at([max(1, rows)]) + rows * _INDEX_BYTES_PER_ROW


def expert_peers(config: Config) -> int:
    """Return the number of ranks whose tokens one rank's experts can receive."""
    if not config.num_moe_experts:
        return 1
    return config.expert_model_parallel_size * config.expert_tensor_parallel_size


class Segment:
    """The layers that upstream recomputes in one piece."""

    def __init__(self, layers: Sequence[Model]) -> None:
        self.layers = list(layers)
        self.memory = UpperBound()  # without the experts
        self.experts = []
        for layer in self.layers:
            for module in layer.modules():
                if hasattr(module, 'token_dispatcher') and hasattr(module, 'experts'):
                    self.experts.append(Experts(module))

    def bound(self, shape: Shape) -> float:
        """Return the most bytes that the segment holds for this micro-batch, however its tokens are routed."""
        return self.memory.at(shape.sizes) + self.experts_bound(shape)

    def needs_measurement(self, shape: Shape) -> bool:
        """Return whether `bound` may be far too high for this micro-batch."""
        return not self.memory.is_tight_at(shape.sizes) or math.isinf(self.experts_bound(shape))

    def experts_bound(self, shape: Shape) -> float:
        """Return the experts' part of `bound`."""
        return sum(experts.bound(experts.most_rows(shape)) for experts in self.experts)


def segments_of(block: Model) -> list[Segment]:
    """Return what the job's flags recompute in this block, in the order in which upstream's forward pass reaches it."""
    layers = list(block.layers)
    count = block.config.recompute_num_layers
    if block.config.recompute_method == 'block':
        return [Segment([layer]) for layer in layers[:count]]
    return [Segment(layers[start : start + count]) for start in range(0, len(layers), count)]


@dataclass
class _ExpertCall:
    """One call of a layer's experts. The fields after `rows` are filled only for a measurement."""

    rows: int
    inputs: tuple[Any, ...] = ()
    outputs: tuple[Any, ...] = ()
    allocated: int = 0


@dataclass
class SegmentCall:
    """One run of a segment with gradients. With `measures`, the run is added to the segment's measurements."""

    segment: Segment
    shape: Shape
    allocator: Allocator | None
    measures: bool
    _expert_calls: dict[Experts, _ExpertCall] = field(default_factory=dict)
    _allocated: int = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note what the experts receive within the block, and what the allocator hands out."""
        with ExitStack() as hooks:
            for experts in self.segment.experts:
                self._watch(experts, hooks)
            before = self._read_allocator()
            yield
            self._allocated = self._read_allocator() - before

    def _read_allocator(self) -> int:
        if self.measures and self.allocator:
            return self.allocator.allocated()
        return 0

    def _watch(self, experts: Experts, hooks: ExitStack) -> None:
        def before(module: Model, inputs: tuple[Any, ...]) -> None:
            if inputs:
                self._expert_calls[experts] = _ExpertCall(len(inputs[0]), allocated=-self._read_allocator())

        def after(module: Model, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
            if inputs:
                call = self._expert_calls[experts]
                call.allocated += self._read_allocator()
                # Only the graph's nodes are held, so that the tensors are freed when they would be without us.
                call.inputs = graph.nodes_of(inputs)
                call.outputs = graph.nodes_of(outputs)

        hooks.enter_context(experts.module.register_forward_pre_hook(before))
        if self.measures:
            hooks.enter_context(experts.module.register_forward_hook(after))

    def record(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        """Measure what the run has left in memory. `inputs` and `outputs` are nodes of the graph.

        The graph does not show what native code saves, and the allocator's count is lowered by anything that was freed
        meanwhile. So the larger of the two counts is used.
        """
        saved = graph.saved_between(inputs, outputs)
        weights = graph.weights_of(self.segment.layers)
        saved = {storage: size for storage, size in saved.items() if storage not in weights}

        bytes_in_experts = 0
        for experts, call in self._expert_calls.items():
            saved_by_experts = sum(saved.pop(storage, 0) for storage in graph.saved_between(call.inputs, call.outputs))
            held = max(saved_by_experts, call.allocated)
            bytes_in_experts += held
            if call.rows:  # experts without a token show nothing about the memory per token
                experts.memory.add([call.rows], held)
        bytes_elsewhere = max(sum(saved.values()), self._allocated - bytes_in_experts)
        self.segment.memory.add(self.shape.sizes, bytes_elsewhere)

    def held_bytes(self) -> float:
        """Return an upper bound for what the run holds, now that the experts' rows are known."""
        held = self.segment.memory.at(self.shape.sizes)
        for experts in self.segment.experts:
            rows = experts.most_rows(self.shape)
            if experts in self._expert_calls:
                rows = self._expert_calls[experts].rows
            held += experts.bound(rows)
        return held
