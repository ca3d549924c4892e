"""Find the nearest settings under which a job fits its device."""

import bisect
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from swift_guard import settings
from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import CP, EP, ETP, FIRST, LAST, PP, TP, VPP, Job
from swift_guard.preflight.planning import dry_run, memory
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

MAX_LISTED, MAX_BUILT, MAX_CHANGES = 3, 9, 4
_RECOMPUTE = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}
_OFFLOAD = {'optimizer_cpu_offload': True, 'use_precision_aware_optimizer': True, 'optimizer_offload_fraction': 1.0}


@dataclass(frozen=True)
class Options:
    """Ours that change memory."""

    lean: bool
    precomputed: bool

    def variables(self) -> list[str]:
        chosen = {settings.LEAN_HEAD.name: self.lean, settings.PRECOMPUTE_REFERENCE.name: self.precomputed}
        return [f'{name}=1' for name, on in chosen.items() if on]


@dataclass
class Alternative:
    flags: Json
    variables: list[str]
    peak: int


def peak_of(stages: list[Stage], options: Options) -> int:
    return max(sum(memory.peak(stage, index, **vars(options)).values()) for index, stage in enumerate(stages))


def with_length(stages: list[Stage], length: int) -> list[Stage]:
    args = SimpleNamespace(**{**vars(stages[0].args), 'seq_length': length})
    return [dataclasses.replace(stage, args=args) for stage in stages]


def without_images(stages: list[Stage]) -> list[Stage]:
    return [dataclasses.replace(stage, tower_elements=0) for stage in stages]


def longest_that_fits(stages: list[Stage], options: Options, device: int) -> int:
    """In tokens, up to the job's own limit."""
    lengths = range(1, stages[0].args.seq_length + 1)
    return bisect.bisect_right(lengths, device, key=lambda length: peak_of(with_length(stages, length), options))


def _rebuilt(job: Job, like: list[Stage], sandbox: Sandbox) -> list[Stage] | Failure:
    built = dry_run.stages_of([job], sandbox)[0]
    if isinstance(built, Failure):
        return built
    return with_length(built if like[0].tower_elements else without_images(built), like[0].args.seq_length)


def needless(job: Job, stages: list[Stage], options: Options, device: int, sandbox: Sandbox) -> list[Alternative]:
    """Ways of saving memory that cost time, and without which the job fits too. Each takes those before it along."""
    found: list[Alternative] = []
    uses: list[tuple[Json, bool]] = [
        (_OFFLOAD, job['optimizer_cpu_offload']),
        (_RECOMPUTE, job['recompute_granularity'] == 'full'),
    ]
    for flags in (flags for flags, used in uses if used):
        # The precision-aware optimizer stays, as a resume needs the same state.
        off = [name for name in flags if name in job.flags and name != 'use_precision_aware_optimizer']
        changes = {**(found[-1].flags if found else {}), **dict.fromkeys(off)}
        other = _rebuilt(job.changed(**changes), stages, sandbox)
        if not isinstance(other, Failure) and (peak := peak_of(other, options)) <= device:
            found.append(Alternative(changes, [], peak))
    return found


def _moves(job: Job, stages: list[Stage]) -> list[list[tuple[float, Json]]]:
    """For each thing that can change, its choices with their distance from the job."""

    def larger(name: str, limit: int, **also: object) -> list[tuple[float, Json]]:
        sizes = [size for size in range(job[name] + 1, limit + 1) if job.world_size % size == 0]
        return [(1 + math.log2(size / job[name]) / 2, {name: size, **also}) for size in sizes[:4]]

    batch, even_stages = job['micro_batch_size'], dict.fromkeys((FIRST, LAST, VPP, 'pipeline_model_parallel_layout'))
    return [
        [(1 + math.log2(batch / size) / 4, {'micro_batch_size': size}) for size in (1, 2, 4, 8) if size < batch],
        larger(TP, job.ranks_per_node, sequence_parallel=True),
        larger(PP, min(job.world_size, stages[0].config.num_layers), **even_stages),
        larger(CP, job.world_size),
        larger(EP, min(job.world_size, stages[0].config.num_moe_experts or 0)),
        [(1.0, {'sequence_parallel': True})] if job[TP] > 1 else [],
        [(1.25, _RECOMPUTE)],
        [(2.0, _OFFLOAD)],
    ]


def _guess(stages: list[Stage], job: Job, other: Job) -> list[Stage]:
    """Roughly what `other` holds, by scaling what `job` does. It only decides which jobs are worth building."""
    args, count = copy.copy(stages[0].args), other[PP]
    for name in (TP, PP, CP, EP, ETP, 'micro_batch_size', 'sequence_parallel', *_RECOMPUTE):
        setattr(args, name, other[name])
    args.num_microbatches = other.micro_batches
    if count != len(stages):
        layers = sorted((layer for s in stages for chunk in s.chunks for layer in chunk), key=lambda each: each.number)
        held = ('weights', 'expert_weights', 'gradients', 'reference')
        shares: Any = {name: sum(getattr(stage, name) for stage in stages) // count for name in held}
        even = dataclasses.replace(stages[-1], tower_elements=0, chunks=[layers[: -(-len(layers) // count)]], **shares)
        stages = [dataclasses.replace(even, parts=[], mtp_layers=[])] * (count - 1) + [even]

    def scaled(stage: Stage) -> Stage:
        experts = stage.expert_weights / max(1, stage.weights)
        scale = (1 - experts) * job[TP] / other[TP] + experts * job[EP] / other[EP]
        sizes: Any = {name: int(getattr(stage, name) * scale) for name in ('weights', 'gradients', 'reference')}
        # The optimizer's state is spread over all ranks in any layout.
        offloaded = all(other[name] == value for name, value in _OFFLOAD.items())
        return dataclasses.replace(stage, args=args, optimizer=0 if offloaded else stage.optimizer, **sizes)

    return [scaled(stage) for stage in stages]


def _candidates(job: Job, stages: list[Stage]) -> Iterator[Json]:
    moves = [[(d, change) for d, change in choices if _differences(job, change)] for choices in _moves(job, stages)]
    subsets = (chosen for count in range(MAX_CHANGES + 1) for chosen in itertools.combinations(moves, count))
    combined = (combination for chosen in subsets for combination in itertools.product(*chosen))
    for combination in sorted(combined, key=lambda each: sum(distance for distance, _ in each)):
        changes = _differences(job, {name: value for _, change in combination for name, value in change.items()})
        other = job.changed(**changes)
        sharded = (other[TP] * other[PP] * other[CP], other[EP] * other[ETP] * other[PP])
        if not any(job.world_size % size for size in sharded):
            yield changes


def _differences(job: Job, changes: Json) -> Json:
    return {name: value for name, value in changes.items() if job[name] != value}


def alternatives(job: Job, stages: list[Stage], own: Options, device: int, sandbox: Sandbox) -> list[Alternative]:
    """Each was built by upstream and counted. With our options they are listed only if they need them."""
    choices = list(dict.fromkeys([own, Options(True, own.precomputed), Options(True, job['rlhf_type'] == 'dpo')]))
    found: list[Alternative] = []
    settled: list[Json] = []  # refused, or listed: more changes on top of these would add nothing
    built = 0
    for changes in _candidates(job, stages):
        other = job.changed(**changes)
        # One way with our options is enough. They have yet to run on the user's hardware.
        usable = choices[:1] if any(each.variables for each in found) else choices
        if any(changes.items() >= each.items() for each in settled):
            continue
        if peak_of(_guess(stages, job, other), usable[-1]) > device:
            continue
        real = _rebuilt(other, stages, sandbox) if changes else stages
        built += 1
        if isinstance(real, Failure):
            settled += [changes] if len(changes.keys() - {'sequence_parallel'}) == 1 else []
        elif options := next((each for each in usable if peak_of(real, each) <= device), None):
            added = [variable for variable in options.variables() if variable not in own.variables()]
            found.append(Alternative(changes, added, peak_of(real, options)))
            settled += [] if added else [changes]
        if len(found) == MAX_LISTED or built == MAX_BUILT:
            break
    return found
