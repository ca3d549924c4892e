"""How long micro-batches take. Times are whole numbers, so every rank gets the same ones on any processor."""

import math
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.common.arithmetic import Arithmetic
from swift_guard.upstream import Arguments, Array, later_flag, np

TOKEN = 1000  # the time of one token's matrix products


class Device(NamedTuple):
    """Only the ratios matter, and only roughly."""

    flops: float
    seconds_a_layer: float  # to launch its forward pass
    expert_layer: float  # as so many layers
    tokens_a_pass: int  # reading the weights and adding up their gradients take as long as these


ACCELERATOR, CPU = Device(250e12, 6e-4, 2.5, 150), Device(60e9, 5e-4, 2.5, 25)


@dataclass(frozen=True)
class Layout:
    ranks: int  # data-parallel ones
    peers: int = 1  # so many neighbours among them wait for each other in every layer
    stages: int = 1
    chunks: int = 1  # of a virtual pipeline
    group: int = 1  # the micro-batches that it takes together
    shards: int = 1  # the devices that share a micro-batch's work in a stage
    padded: bool = False

    @classmethod
    def of(cls, args: Arguments | SimpleNamespace, has_experts: bool) -> 'Layout':
        ranks, stages = args.data_parallel_size, args.pipeline_model_parallel_size
        shards = args.tensor_model_parallel_size * args.context_parallel_size
        sharing = args.expert_model_parallel_size * (args.expert_tensor_parallel_size or 1) if has_experts else 1
        peers = ranks if later_flag(args, 'use_megatron_fsdp') else math.gcd(ranks, math.lcm(sharing, shards) // shards)
        chunks = args.virtual_pipeline_model_parallel_size or 1
        group = (args.microbatch_group_size_per_vp_stage or stages) if chunks > 1 else 1
        return cls(ranks, peers, stages, chunks, group, shards, not args.padding_free)

    @property
    def lanes(self) -> int:
        """Groups of peers. They meet only when the step ends."""
        return self.ranks // self.peers

    @property
    def bubble(self) -> float:
        """In micro-batches."""
        return (self.stages - 1) / self.chunks

    @property
    def in_flight(self) -> int:
        """The most micro-batches of which a stage holds activations at once."""
        return self.stages if self.chunks == 1 else 2 * self.group

    def allowed(self, count: int) -> int:
        """The first number of micro-batches from `count` on that Megatron's schedule accepts."""
        count = max(count, self.group)
        return count + self.stages - count % self.group if 0 < count % self.group < self.stages else count


@dataclass(frozen=True)
class Timing:
    arithmetic: Arithmetic
    layout: Layout
    device: Device

    @property
    def launch(self) -> int:
        """What a micro-batch takes beside its tokens."""
        model, device = self.arithmetic, self.device
        seconds = device.seconds_a_layer * (model.layers + (device.expert_layer - 1) * model.expert_layers)
        return round(TOKEN * (seconds * device.flops * self.layout.shards / model.token + device.tokens_a_pass))

    def of_sequences(self, lengths: Array) -> Array:
        return TOKEN * lengths + np.floor(self.arithmetic.attention(lengths) * (TOKEN / self.arithmetic.token))

    def of_a_step(self, work: Array, tokens: Array) -> float:
        """Both are [micro-batch, rank]. Peers wait for the slowest of them, and share their experts' work."""
        layout = self.layout
        routed = tokens * (TOKEN * self.arithmetic.experts // self.arithmetic.token)
        own, routed = (each.reshape(len(work), layout.lanes, layout.peers) for each in (work - routed, routed))
        times = own.max(2) + routed.sum(2) // layout.peers + self.launch
        busy = times.sum(0)
        idle = _pipelined(times, layout.stages) - busy if layout.stages > 1 else 0
        return float((busy + idle // layout.chunks).max())


@cache
def _schedule(count: int, stages: int) -> tuple[Array, Array, Array]:
    """For each tick and stage of 1F1B: the stage that it waits for, its micro-batch, and the thirds of it that run."""
    tick, stage = np.indices((2 * (count + stages - 1), stages))
    forward = (tick - stage) % 2 == 0
    batch = np.where(forward, tick - stage, tick + stage + 1 - 2 * stages) // 2
    busy = (batch >= 0) & (batch < count)
    source = np.where(busy, np.where(forward, stage - 1, stage + 1), stage).clip(0, stages - 1)
    return source, batch.clip(0, count - 1), busy * np.where(forward, 1, 2)


def _pipelined(times: Array, stages: int) -> Array:
    """When each lane's last backward pass ends."""
    sources, batches, thirds = _schedule(len(times), stages)
    ends = np.zeros((stages, times.shape[1]))
    for source, takes in zip(sources, times[batches] * thirds[..., None], strict=True):
        ends = np.maximum(ends, ends[source]) + takes
    return ends[0] // 3
