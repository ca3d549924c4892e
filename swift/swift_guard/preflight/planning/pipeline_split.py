"""Suggest an uneven pipeline split where the output layer makes the last stage the slowest.

A pipeline runs at the pace of its slowest stage. An even split gives the last stage as many layers as the others, and
the output layer and the MTP layers in addition. All layers are taken to be equally fast.
"""

from typing import NamedTuple

from swift_guard.preflight.job import FIRST, LAST, PP, VPP, Job
from swift_guard.preflight.planning import alternatives, memory
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

MIN_SPEEDUP = 1.05  # a smaller modelled gain is not worth a change of the layout

# A job with any of these flags has chosen its own split.
_SPLIT_FLAGS = (
    FIRST,
    LAST,
    VPP,
    'pipeline_model_parallel_layout',
    'account_for_embedding_in_pipeline_split',
    'account_for_loss_in_pipeline_split',
)


class Split(NamedTuple):
    layers: list[int]  # the number of decoder layers on each stage
    speedup: float  # over the even split


def fastest_split(layer_count: int, stage_count: int, extra_on_last: float, micro_batches: int) -> Split:
    """Return the fastest split that Megatron's flags for the first and the last stage can describe.

    `extra_on_last` is the last stage's work besides its decoder layers, as a number of layers.
    """

    def step_time(layers: list[int]) -> float:
        """One micro-batch passes all stages, and each further one adds the time of the slowest stage."""
        slowest = max(*layers[:-1], layers[-1] + extra_on_last)
        return layer_count + extra_on_last + (micro_batches - 1) * slowest

    even = [layer_count // stage_count] * stage_count
    best = even
    for on_last in range(even[-1] - 1, 0, -1):
        # The stages in the middle must be equal. The first stage holds the most activations, so it gets the fewest.
        on_middle = -(-(layer_count - on_last) // (stage_count - 1))
        middle = [on_middle] * (stage_count - 2)
        on_first = layer_count - on_last - sum(middle)
        candidate = [on_first, *middle, on_last]
        if on_first > 0 and step_time(candidate) < step_time(best):
            best = candidate
    return Split(best, step_time(even) / step_time(best))


def find_better_split(
    job: Job, stages: list[Stage], head_fraction: float, options: MemoryOptions, budget_bytes: int, sandbox: Sandbox
) -> Json | None:
    """Return the report's `pipeline_split`: a faster split that upstream builds and that fits in `budget_bytes`.

    `head_fraction` is the output layer's share of the job's work.
    """
    if job[PP] == 1 or any(job.flags.get(name) for name in _SPLIT_FLAGS):
        return None

    layer_count = stages[0].config.num_layers
    layers_with_mtp = stages[0].arithmetic.layers
    head_in_layers = layers_with_mtp * head_fraction / (1 - head_fraction)
    extra_on_last = head_in_layers + layers_with_mtp - layer_count
    split = fastest_split(layer_count, job[PP], extra_on_last, job.micro_batches)
    if split.speedup < MIN_SPEEDUP:
        return None

    flags = {LAST: split.layers[-1]}
    if len(set(split.layers[:-1])) > 1:
        flags = {FIRST: split.layers[0], **flags}
    built = alternatives.build_for_same_data(job.changed(**flags), stages, sandbox)
    if isinstance(built, Failure):
        return None
    peak = memory.peak_bytes(built, options)
    if peak > budget_bytes:
        return None
    return {'flags': flags, 'speedup': round(split.speedup, 2), 'peak': peak}
