"""A cost model: estimate how long micro-batches and steps take in a parallel layout.

The unit of time is a thousandth of one token's matrix products. All times are whole numbers, so that every rank
computes exactly the same values on any processor, and therefore the same plan.
"""

import math
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from swift_guard.common.arithmetic import ModelFlops
from swift_guard.upstream import Arguments, Array, later_flag, np

TIME_PER_TOKEN = 1000  # the time of one token's matrix products, which defines the unit


class Device(NamedTuple):
    """The assumed speed of a device. Only the ratios between these values matter, and only roughly."""

    flops: float  # per second
    launch_seconds: float  # to launch the kernels of one dense layer's forward pass
    expert_launch_factor: float  # a layer with experts takes this many times as long to launch
    weight_access_tokens: int  # reading the weights and accumulating their gradients takes as long as this many tokens


# These values are assumptions. They are not measured on the job's device.
ACCELERATOR = Device(flops=250e12, launch_seconds=6e-4, expert_launch_factor=2.5, weight_access_tokens=150)
CPU = Device(flops=60e9, launch_seconds=5e-4, expert_launch_factor=2.5, weight_access_tokens=25)


@dataclass(frozen=True)
class Layout:
    """The parts of a job's parallel layout that decide how long a step takes.

    Peers are neighbouring data-parallel ranks that wait for each other in every layer, because they share experts or
    FSDP shards. Different peer groups wait for each other only at the end of a step.
    """

    ranks: int  # the data-parallel size
    peers: int = 1  # the number of ranks in a peer group
    stages: int = 1  # the pipeline-parallel size
    chunks: int = 1  # the virtual pipeline size
    interleave: int = 1  # the number of micro-batches that a virtual pipeline runs through one chunk in a row
    shards: int = 1  # the number of devices that share a micro-batch within a stage: TP x CP
    padded: bool = False  # True unless the job is padding-free

    @classmethod
    def of(cls, args: Arguments | SimpleNamespace, has_experts: bool) -> 'Layout':
        """Read the layout from a job's flags."""
        ranks = args.data_parallel_size
        stages = args.pipeline_model_parallel_size
        shards = args.tensor_model_parallel_size * args.context_parallel_size

        expert_devices = 1
        if has_experts:
            expert_devices = args.expert_model_parallel_size * (args.expert_tensor_parallel_size or 1)
        if later_flag(args, 'use_megatron_fsdp'):
            peers = ranks
        else:
            # A data-parallel rank spans `shards` devices. The ranks that one set of experts spans are peers.
            peers = math.gcd(ranks, math.lcm(expert_devices, shards) // shards)

        chunks = args.virtual_pipeline_model_parallel_size or 1
        interleave = 1
        if chunks > 1:
            interleave = args.microbatch_group_size_per_vp_stage or stages
        return cls(ranks, peers, stages, chunks, interleave, shards, padded=not args.padding_free)

    @property
    def peer_groups(self) -> int:
        return self.ranks // self.peers

    @property
    def bubble(self) -> float:
        """Return the idle time of the pipeline in a step, as a number of micro-batches."""
        return (self.stages - 1) / self.chunks

    @property
    def in_flight(self) -> int:
        """Return the largest number of micro-batches whose activations a stage holds at once."""
        if self.chunks == 1:
            return self.stages
        return 2 * self.interleave

    def next_allowed_count(self, count: int) -> int:
        """Return the smallest number of micro-batches that is at least `count` and that Megatron's schedule accepts."""
        count = max(count, self.interleave)
        # The last, incomplete group of an interleaved schedule must still fill the pipeline.
        remainder = count % self.interleave
        if 0 < remainder < self.stages:
            return count + self.stages - remainder
        return count


@dataclass(frozen=True)
class CostModel:
    """The cost model of one model, in one layout, on one kind of device."""

    arithmetic: ModelFlops
    layout: Layout
    device: Device

    @property
    def overhead(self) -> int:
        """Return the time that each micro-batch takes, however few tokens it has."""
        model = self.arithmetic
        device = self.device
        dense_equivalents = model.layers + (device.expert_launch_factor - 1) * model.expert_layers
        launch_seconds = device.launch_seconds * dense_equivalents
        launch_tokens = launch_seconds * device.flops * self.layout.shards / model.token
        return round(TIME_PER_TOKEN * (launch_tokens + device.weight_access_tokens))

    def sequence_times(self, lengths: Array) -> Array:
        """Return the time of each sequence: a term that is linear in its length, plus its attention."""
        time_per_flop = TIME_PER_TOKEN / self.arithmetic.token
        return TIME_PER_TOKEN * lengths + np.floor(self.arithmetic.attention(lengths) * time_per_flop)

    def step_time(self, work: Array, tokens: Array) -> float:
        """Return the time of a step. `work` and `tokens` are each micro-batch's time and size: [micro-batch, rank]."""
        layout = self.layout
        expert_time_per_token = TIME_PER_TOKEN * self.arithmetic.experts // self.arithmetic.token
        expert_work = tokens * expert_time_per_token
        local_work = work - expert_work

        # Peers wait for the slowest of them, and share the work of their experts evenly.
        by_group = (len(work), layout.peer_groups, layout.peers)
        slowest_peer = local_work.reshape(by_group).max(2)
        expert_share = expert_work.reshape(by_group).sum(2) // layout.peers
        times = slowest_peer + expert_share + self.overhead

        busy = times.sum(0)
        if layout.stages == 1:
            return float(busy.max())
        idle = _simulate_pipeline(times, layout.stages) - busy
        return float((busy + idle // layout.chunks).max())


class _PipelineSchedule(NamedTuple):
    """The one-forward-one-backward (1F1B) schedule. Each array is [tick, stage]."""

    waits_for: Array  # the stage whose previous tick must have ended
    micro_batch: Array
    thirds: Array  # of the micro-batch's time: 1 for a forward pass, 2 for a backward pass, and 0 when idle


@cache
def _pipeline_schedule(micro_batches: int, stages: int) -> _PipelineSchedule:
    """Lay out the 1F1B schedule in ticks, in which each stage alternates between forward and backward passes."""
    ticks = 2 * (micro_batches + stages - 1)
    tick, stage = np.indices((ticks, stages))
    is_forward = (tick - stage) % 2 == 0
    micro_batch = np.where(is_forward, tick - stage, tick + stage + 1 - 2 * stages) // 2
    is_busy = (micro_batch >= 0) & (micro_batch < micro_batches)

    sender = np.where(is_forward, stage - 1, stage + 1)
    waits_for = np.where(is_busy, sender, stage).clip(0, stages - 1)
    thirds = np.where(is_busy, np.where(is_forward, 1, 2), 0)
    return _PipelineSchedule(waits_for, micro_batch.clip(0, micro_batches - 1), thirds)


def _simulate_pipeline(times: Array, stages: int) -> Array:
    """Return the time at which each peer group's last backward pass ends. `times` is [micro-batch, peer group]."""
    schedule = _pipeline_schedule(len(times), stages)
    # The durations are in thirds of the unit, so that they stay whole numbers.
    durations = times[schedule.micro_batch] * schedule.thirds[..., None]
    end_times = np.zeros((stages, times.shape[1]))
    for waits_for, duration in zip(schedule.waits_for, durations, strict=True):
        end_times = np.maximum(end_times, end_times[waits_for]) + duration
    return end_times[0] // 3
