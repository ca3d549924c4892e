"""Search for similar flags with which a job fits in device memory, and for memory savings that it does not need.

The search tries combinations of changes, from the smallest to the largest. Building a job takes seconds, so a rough
guess first rules out the combinations that clearly do not fit. Start reading at `find_alternatives`.
"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from swift_guard.preflight.job import CP, EP, ETP, FIRST, LAST, PP, TP, VPP, Job
from swift_guard.preflight.planning import dry_run, memory
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

MAX_LISTED = 3  # alternatives in the report
MAX_BUILT = 9  # candidates that are built before the search gives up
MAX_COMBINED_CHANGES = 4  # in one candidate
_MAX_SIZES_TRIED = 4  # larger sizes for each kind of parallelism

_FULL_RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
_FULL_OFFLOAD = {
    'optimizer_cpu_offload': True,
    'use_precision_aware_optimizer': True,
    'optimizer_offload_fraction': 1.0,
}


@dataclass
class Alternative:
    """A change to the job, and the memory that the job then needs. The field names are keys of the JSON report."""

    flags: Json  # the value None removes a flag
    variables: list[str]  # NAME=VALUE assignments to add
    peak: int  # bytes


def find_alternatives(
    job: Job, stages: list[Stage], options: MemoryOptions, budget_bytes: int, sandbox: Sandbox
) -> list[Alternative]:
    """Return the smallest changes with which the job needs at most `budget_bytes`.

    Upstream has built each alternative, so its flags are valid. An alternative turns on more of swift-guard's memory
    options only if it does not fit without them.
    """
    # From the fewest options to the most.
    option_sets = [
        options,
        dataclasses.replace(options, lean_head=True),
        dataclasses.replace(options, lean_head=True, precomputed_reference=job['rlhf_type'] == 'dpo'),
    ]
    option_sets = list(dict.fromkeys(option_sets))

    alternatives: list[Alternative] = []
    finished: list[Json] = []  # changes that were refused or listed. Adding more changes to them would gain nothing
    built_count = 0
    for changes in _candidate_changes(job, stages):
        if any(changes.items() >= earlier.items() for earlier in finished):
            continue
        candidate = job.changed(**changes)
        if memory.peak_bytes(_guess_stages(stages, job, candidate), option_sets[-1]) > budget_bytes:
            continue

        built = build_for_same_data(candidate, stages, sandbox) if changes else stages
        built_count += 1
        if isinstance(built, Failure):
            # If several flags were changed together, it is unknown which of them was refused.
            if len(changes.keys() - {'sequence_parallel'}) == 1:
                finished.append(changes)
        else:
            needed_options = _first_options_that_fit(built, option_sets, budget_bytes)
            if needed_options:
                variables = needed_options.variables_beyond(options)
                alternatives.append(Alternative(changes, variables, memory.peak_bytes(built, needed_options)))
                if variables:
                    # List only one alternative that relies on these options, as they have yet to run on this hardware.
                    option_sets = [options]
                else:
                    finished.append(changes)

        if len(alternatives) == MAX_LISTED or built_count == MAX_BUILT:
            break
    return alternatives


def find_unneeded_savings(
    job: Job, stages: list[Stage], options: MemoryOptions, budget_bytes: int, sandbox: Sandbox
) -> list[Alternative]:
    """Return the ways to run the job without offload or full recompute, which cost time, within `budget_bytes`.

    Each entry includes the changes of the entries before it.
    """
    savings: list[Json] = []
    if job['optimizer_cpu_offload']:
        savings.append(_FULL_OFFLOAD)
    if job['recompute_granularity'] == 'full':
        savings.append(_FULL_RECOMPUTE)

    alternatives = []
    accepted_changes: Json = {}
    for saving_flags in savings:
        # The precision-aware optimizer stays on, because a resume needs the same kind of optimizer state.
        removed = [name for name in saving_flags if name in job.flags and name != 'use_precision_aware_optimizer']
        changes = {**accepted_changes, **dict.fromkeys(removed)}
        built = build_for_same_data(job.changed(**changes), stages, sandbox)
        if isinstance(built, Failure):
            continue
        peak = memory.peak_bytes(built, options)
        if peak <= budget_bytes:
            alternatives.append(Alternative(changes, [], peak))
            accepted_changes = changes
    return alternatives


def _first_options_that_fit(
    stages: list[Stage], option_sets: list[MemoryOptions], budget_bytes: int
) -> MemoryOptions | None:
    for options in option_sets:
        if memory.peak_bytes(stages, options) <= budget_bytes:
            return options
    return None


def build_for_same_data(job: Job, original_stages: list[Stage], sandbox: Sandbox) -> list[Stage] | Failure:
    """Build a changed job, with the same assumptions about sample length and images as in `original_stages`."""
    stages = dry_run.build(job, sandbox)
    if isinstance(stages, Failure):
        return stages
    if not original_stages[0].tower_elements:
        stages = memory.without_images(stages)
    return memory.with_sequence_length(stages, original_stages[0].args.seq_length)


class _Change(NamedTuple):
    cost: float  # how far the change takes the job from what the user asked for. It only orders the search
    flags: Json


def _possible_changes(job: Job, stages: list[Stage]) -> list[list[_Change]]:
    """Return the ways to save memory, in groups. A candidate takes at most one change from each group."""
    config = stages[0].config

    def larger_sizes(flag: str, limit: int, **other_flags: object) -> list[_Change]:
        sizes = [size for size in range(job[flag] + 1, limit + 1) if job.world_size % size == 0]
        return [
            _Change(1 + math.log2(size / job[flag]) / 2, {flag: size, **other_flags})
            for size in sizes[:_MAX_SIZES_TRIED]
        ]

    micro_batch_size = job['micro_batch_size']
    smaller_micro_batches = [
        _Change(1 + math.log2(micro_batch_size / size) / 4, {'micro_batch_size': size})
        for size in (1, 2, 4, 8)
        if size < micro_batch_size
    ]
    sequence_parallelism = []
    if job[TP] > 1:
        sequence_parallelism.append(_Change(1.0, {'sequence_parallel': True}))
    # The flags that assign layers to stages are valid only for the job's own number of stages.
    without_layer_assignment = dict.fromkeys((FIRST, LAST, VPP, 'pipeline_model_parallel_layout'))

    return [
        smaller_micro_batches,
        larger_sizes(TP, job.ranks_per_node, sequence_parallel=True),
        larger_sizes(PP, min(job.world_size, config.num_layers), **without_layer_assignment),
        larger_sizes(CP, job.world_size),
        larger_sizes(EP, min(job.world_size, config.num_moe_experts or 0)),
        sequence_parallelism,
        [_Change(1.25, _FULL_RECOMPUTE)],
        [_Change(2.0, _FULL_OFFLOAD)],
    ]


def _candidate_changes(job: Job, stages: list[Stage]) -> Iterator[Json]:
    """Yield the changed flags of each candidate, cheapest first. The first candidate changes nothing."""
    groups = []
    for group in _possible_changes(job, stages):
        groups.append([change for change in group if _differing_flags(job, change.flags)])

    combinations: list[tuple[_Change, ...]] = []
    for count in range(MAX_COMBINED_CHANGES + 1):
        for chosen_groups in itertools.combinations(groups, count):
            combinations += itertools.product(*chosen_groups)
    combinations.sort(key=lambda combination: sum(change.cost for change in combination))

    for combination in combinations:
        flags = {}
        for change in combination:
            flags.update(change.flags)
        changes = _differing_flags(job, flags)
        if _layout_divides_ranks(job.changed(**changes)):
            yield changes


def _differing_flags(job: Job, flags: Json) -> Json:
    return {name: value for name, value in flags.items() if job[name] != value}


def _layout_divides_ranks(job: Job) -> bool:
    """Return whether the job's ranks form complete replicas, both of the dense layers and of the experts."""
    dense_ranks = job[TP] * job[PP] * job[CP]
    expert_ranks = job[EP] * job[ETP] * job[PP]
    return job.world_size % dense_ranks == 0 and job.world_size % expert_ranks == 0


def _guess_stages(stages: list[Stage], job: Job, candidate: Job) -> list[Stage]:
    """Guess what the stages of `candidate` hold, by scaling the built `stages` of `job`.

    The guess only decides whether the candidate is worth building.
    """
    args = copy.copy(stages[0].args)
    for name in (TP, PP, CP, EP, ETP, 'micro_batch_size', 'sequence_parallel', *_FULL_RECOMPUTE):
        setattr(args, name, candidate[name])
    args.num_microbatches = candidate.micro_batches
    if candidate[PP] != len(stages):
        stages = _split_evenly(stages, candidate[PP])
    is_offloaded = all(candidate[name] == value for name, value in _FULL_OFFLOAD.items())

    guessed_stages = []
    for stage in stages:
        # TP divides the dense weights, and EP divides the weights of the experts.
        expert_share = stage.expert_weight_bytes / max(1, stage.weight_bytes)
        scale = (1 - expert_share) * job[TP] / candidate[TP] + expert_share * job[EP] / candidate[EP]
        guessed = dataclasses.replace(
            stage,
            args=args,
            weight_bytes=int(stage.weight_bytes * scale),
            gradient_bytes=int(stage.gradient_bytes * scale),
            reference_bytes=int(stage.reference_bytes * scale),
            # The optimizer's state is not scaled, because every layout spreads it over all ranks.
            optimizer_bytes=0 if is_offloaded else stage.optimizer_bytes,
        )
        guessed_stages.append(guessed)
    return guessed_stages


def _split_evenly(stages: list[Stage], stage_count: int) -> list[Stage]:
    """Return `stage_count` stages of equal size that together hold the same model. Only the last one has the head."""
    layers = []
    for stage in stages:
        layers += stage.layers
    layers.sort(key=lambda layer: layer.number)

    last_stage = dataclasses.replace(
        stages[-1],
        chunks=[layers[: math.ceil(len(layers) / stage_count)]],
        tower_elements=0,
        weight_bytes=sum(stage.weight_bytes for stage in stages) // stage_count,
        expert_weight_bytes=sum(stage.expert_weight_bytes for stage in stages) // stage_count,
        gradient_bytes=sum(stage.gradient_bytes for stage in stages) // stage_count,
        reference_bytes=sum(stage.reference_bytes for stage in stages) // stage_count,
    )
    earlier_stage = dataclasses.replace(last_stage, other_parts=[], mtp_layers=[])
    return [earlier_stage] * (stage_count - 1) + [last_stage]
