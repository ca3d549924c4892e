"""Everything that `swift-guard plan` finds out about a job."""

import os
from dataclasses import dataclass, field

from swift_guard import settings
from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import Job, as_flags
from swift_guard.preflight.planning import dry_run, fitting, memory, nearest, traps
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_the_portable_backend
from swift_guard.upstream import Json

MAX_FAULTS, SHORT_SAMPLE = 3, 1024
_WORTH_SUGGESTING = 0.05  # of the peak


@dataclass
class Fault:
    message: str
    remedies: list[Json] = field(default_factory=list)


@dataclass
class Checked:
    job: Job
    stages: list[Stage]  # none if there are faults
    faults: list[Fault]
    warnings: list[str]


def _without_missing_weights(job: Job, warnings: list[str]) -> Job:
    for flag in WEIGHT_FLAGS:
        paths = job[flag] if isinstance(job[flag], list) else [job[flag]]
        if any(path and not os.path.isdir(path) for path in paths):
            warnings.append(f'{as_flags({flag: job[flag]})} is not on this machine, and was not checked.')
            adapting = 'adapter' in flag and job['tuner_type'] == 'full'  # upstream would switch to LoRA
            job = job.changed(**{flag: None}, **({'tuner_type': 'lora'} if adapting else {}))
    return job


def check(given: Job, sandbox: Sandbox) -> Checked:
    """Upstream stops at its first refusal, so each later one is found by fixing those before it."""
    warnings = list(traps.of_the_command(given, sandbox.environment))
    job = fixed = sandbox.open_model(_without_missing_weights(given, warnings))
    if left_out := for_the_portable_backend(job)[1]:
        warnings.append(f'The model was built without what needs native kernels: {left_out}.')
    faults: list[Fault] = []
    while isinstance(outcome := dry_run.stages_of([fixed], sandbox)[0], Failure):
        remedies, legal = nearest.remedies(fixed, outcome, sandbox)
        faults.append(Fault(outcome.message, remedies))
        if legal or not remedies or len(faults) == MAX_FAULTS:
            break
        fixed = fixed.changed(**remedies[0])
    stages = [] if isinstance(outcome, Failure) else outcome
    warnings += stages[0].idle_flags if stages else []
    return Checked(job, [] if faults else stages, faults, warnings)


def _suggestions(stages: list[Stage], own: fitting.Options) -> list[Json]:
    peak, suggestions = fitting.peak_of(stages, own), []
    for other in (fitting.Options(True, own.precomputed), fitting.Options(own.lean, True)):
        if (saved := peak - fitting.peak_of(stages, other)) > _WORTH_SUGGESTING * peak:
            variable = next(each for each in other.variables() if each not in own.variables())
            suggestions.append({'variable': variable, 'saves': saved})
    return suggestions


def _stage_report(stage: Stage, index: int, options: fitting.Options) -> Json:
    parts = memory.peak(stage, index, **vars(options))
    layers = [layer.number for chunk in stage.chunks for layer in chunk]
    sizes = {'bytes': parts, 'peak': sum(parts.values()), 'host_optimizer_bytes': stage.host_optimizer}
    return {'layers': layers, 'also': stage.parts, **sizes}


def make(given: Job, device: str, sandbox: Sandbox) -> Json:
    checked = check(given, sandbox)
    job, stages = checked.job, checked.stages
    report: Json = {'ok': False, 'nodes': job.nodes, 'ranks_per_node': job.ranks_per_node}
    report.update(faults=[vars(fault) for fault in checked.faults], warnings=checked.warnings)
    if checked.faults:
        return report
    on_ascend = bool(sandbox.environment.get('ASCEND_RT_VISIBLE_DEVICES'))
    device = device or ('910B' if on_ascend else 'H200')
    capacity = settings.device_bytes(device)
    comfortable = int(capacity * memory.COMFORTABLE)
    options = fitting.Options(settings.LEAN_HEAD.get(), settings.PRECOMPUTE_REFERENCE.get())
    checked.warnings += traps.of_the_model(job, stages[0].config, on_ascend or device.upper() == '910B')
    length, longest = stages[0].args.seq_length, fitting.longest_that_fits(stages, options, capacity)
    others = [] if longest == length else fitting.alternatives(job, stages, options, comfortable, sandbox)
    if comfortable < fitting.peak_of(stages, options) <= capacity:
        checked.warnings.append('Little memory is left, and the estimate can be a fifth too low.')
    return {
        **report,
        # Packs are always full. Other samples may all be shorter than they are allowed to be.
        'ok': longest >= (length if job['packing'] else min(length, SHORT_SAMPLE)),
        'max_length': length,
        'longest_that_fits': longest,
        'layout': job.layout(),
        'micro_batches': job.micro_batches,
        'tokens_in_a_micro_batch': int(memory.tokens_in_a_micro_batch(stages[0].args)),
        'device': {'name': device, 'bytes': capacity},
        'stages': [_stage_report(stage, index, options) for index, stage in enumerate(stages)],
        'host_bytes_a_node': memory.host_bytes_a_node(stages, job.nodes, job.ranks_per_node),
        'checkpoint_bytes': int(sum(stage.checkpoint for stage in stages) * job.world_size / len(stages)),
        'suggestions': _suggestions(stages, options),
        'alternatives': [vars(each) for each in others],
    }
