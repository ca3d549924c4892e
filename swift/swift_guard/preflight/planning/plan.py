"""Everything that `swift-guard plan` finds out about a job."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial

from swift_guard import settings
from swift_guard.patching.versions import installed_version
from swift_guard.preflight import forks
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import Job, as_flags
from swift_guard.preflight.planning import balancing, dry_run, fitting, lengths, memory, nearest, traps
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_the_portable_backend
from swift_guard.speed.balance import limits
from swift_guard.upstream import Json

MAX_FAULTS, SHORT_SAMPLE = 3, 1024
_WORTH_SUGGESTING = 0.05  # of the peak
_STACK = ('megatron-core', 'mcore-bridge', 'transformers')
_PLAIN = (
    *('model', 'model_type', 'template', 'torch_dtype', 'dataset', 'max_length', 'truncation_strategy', 'use_hf'),
    *('rlhf_type', 'task_type', 'num_labels', 'problem_type', 'output_dir', 'add_version', 'check_model', 'report_to'),
)
_PLAIN_STEP = {'train_iters': 1, 'global_batch_size': 2, 'dataloader_num_workers': 0}
_FOR_ANY_MODEL = {'padding_free': False, 'attention_backend': 'auto'}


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
    data: lengths.Lengths | None


def _without_missing_weights(job: Job, warnings: list[str]) -> Job:
    for flag in WEIGHT_FLAGS:
        paths = job[flag] if isinstance(job[flag], list) else [job[flag]]
        if any(path and not os.path.isdir(path) for path in paths):
            warnings.append(f'{as_flags({flag: job[flag]})} is not on this machine, and was not checked.')
            adapting = 'adapter' in flag and job['tuner_type'] == 'full'  # upstream would switch to LoRA
            job = job.changed(**{flag: None}, **({'tuner_type': 'lora'} if adapting else {}))
    return job


def plainest(job: Job) -> Job:
    """The job's model and method on one rank, with none of its other flags. If that fails, they are not to blame."""
    kept = {name: job[name] for name in _PLAIN if name in job.flags}
    return Job(job.command, {**kept, **_PLAIN_STEP, **_FOR_ANY_MODEL})


def _require_a_model_that_builds(job: Job, sandbox: Sandbox) -> None:
    as_text = Job('sft', job.flags).changed(rlhf_type=None, task_type=None, num_labels=None, problem_type=None)
    plain = plainest(as_text).changed(dataset=['never/read'])
    if isinstance(outcome := dry_run.stages_of([plain], sandbox)[0], Failure):
        stack = ', '.join(f'{name} {installed_version(name)}' for name in _STACK)
        raise NotChecked(
            f'A {job["model_type"]} model cannot be built here, whatever the flags: {outcome.message.rstrip(".")}. '
            f'It needs native kernels, or other releases than {stack}.'
        )


def _samples(job: Job, data: lengths.Lengths, sandbox: Sandbox) -> int:
    """Return the number of samples in an epoch. Packs are taken to be full."""
    if not job['packing']:
        return data.rows + data.replaced if data.rows else 0
    return min(data.rows, math.ceil(data.tokens / (job['packing_length'] or sandbox.template(job).max_length)))


def check(given: Job, sandbox: Sandbox, *, reading: bool = False) -> Checked:
    """Upstream stops at its first refusal, so each later one is found by fixing those before it."""
    warnings = list(traps.of_the_command(given, sandbox.environment))
    job = sandbox.open_model(_without_missing_weights(given, warnings))
    data = lengths.measure(job, sandbox, warnings) if reading else None
    job = fixed = replace(job, samples=_samples(job, data, sandbox)) if data else job
    if left_out := for_the_portable_backend(job)[1]:
        warnings.append(f'The model was built without what needs native kernels: {left_out}.')
    faults: list[Fault] = []
    while isinstance(outcome := dry_run.stages_of([fixed], sandbox)[0], Failure):
        if not faults:
            outcome.require_its_packages()
            _require_a_model_that_builds(job, sandbox)
        remedies, legal = nearest.remedies(fixed, outcome, sandbox)
        faults.append(Fault(outcome.message, remedies))
        if legal or not remedies or len(faults) == MAX_FAULTS:
            break
        fixed = fixed.changed(**remedies[0])
    stages = [] if isinstance(outcome, Failure) else outcome
    warnings += stages[0].idle_flags if stages else []
    if stages and settings.BALANCE.get() and (reason := limits.obstacle(stages[0].args, stages[0].config)):
        warnings.append(f'{settings.BALANCE.name} has no effect: {reason}.')
    return Checked(job, [] if faults else stages, faults, warnings, data)


def _suggestions(stages: list[Stage], own: fitting.Options) -> list[Json]:
    peak, suggestions = fitting.peak_of(stages, own), []
    for other in (fitting.Options(True, own.precomputed), fitting.Options(own.lean, True)):
        if (saved := peak - fitting.peak_of(stages, other)) > _WORTH_SUGGESTING * peak:
            variable = next(each for each in other.variables() if each not in own.variables())
            suggestions.append({'variable': variable, 'saves': saved})
    return suggestions


def _balance(checked: Checked, sandbox: Sandbox) -> Json | None:
    stage, data = checked.stages[0], checked.data
    a_round = stage.args.micro_batch_size * stage.args.data_parallel_size
    if not data or data.rows < a_round or limits.obstacle(stage.args, stage.config):
        return None
    speedup = forks.call(partial(balancing.speedup, stage, data), sandbox.log)
    return {'on': settings.BALANCE.get(), 'speedup': round(speedup, 2)}


def _stage_report(stage: Stage, index: int, options: fitting.Options) -> Json:
    parts = memory.peak(stage, index, **vars(options))
    layers = [layer.number for chunk in stage.chunks for layer in chunk]
    sizes = {'bytes': parts, 'peak': sum(parts.values()), 'host_optimizer_bytes': stage.host_optimizer}
    return {'layers': layers, 'also': stage.parts, **sizes}


def _lengths_to_fit(checked: Checked) -> tuple[int, int]:
    """The length of each sample in the worst micro-batch that can occur, and in one that surely will."""
    args = checked.stages[0].args
    if args.packing:  # packs are full
        return args.seq_length, args.seq_length
    if not checked.data:
        return args.seq_length, min(args.seq_length, SHORT_SAMPLE)
    longest = min(args.seq_length, checked.data.longest)
    # Without padding, the longest row may have short ones beside it.
    beside = args.micro_batch_size * (2 if args.rlhf_type in ('dpo', 'rm') else 1) if args.padding_free else 1
    return longest, math.ceil(longest / beside)


def _run(checked: Checked, checkpoint_bytes: int) -> Json:
    """Its steps, and the disk that its checkpoints need at the most. Epochs need the data."""
    job, args = checked.job, checked.stages[0].args
    if job.samples is None and args.num_train_epochs and not args.streaming:
        return {'steps': None, 'disk_bytes': None}
    if job.samples is not None and job.samples < args.global_batch_size:
        checked.warnings.append(
            f'The data gives {job.samples:,} samples, so each step of --global_batch_size {args.global_batch_size} '
            'has some of them twice.'
        )
    saves = math.ceil(args.train_iters / (args.save_steps or args.train_iters))
    kept = min(saves, args.save_total_limit + 1) if args.save_total_limit else saves  # a new one is written first
    return {'steps': args.train_iters, 'disk_bytes': kept * checkpoint_bytes}


def make(given: Job, device: str, sandbox: Sandbox) -> Json:
    checked = check(given, sandbox, reading=True)
    job, stages = checked.job, checked.stages
    report: Json = {'ok': False, 'nodes': job.nodes, 'ranks_per_node': job.ranks_per_node}
    report.update(faults=[vars(fault) for fault in checked.faults], warnings=checked.warnings)
    if checked.faults:
        return report
    if checked.data and not checked.data.media:
        stages = fitting.without_images(stages)
    on_ascend = traps.names_ascend(sandbox.environment)
    device = device or ('910B' if on_ascend else 'H200')
    capacity = settings.device_bytes(device)
    comfortable = int(capacity * memory.COMFORTABLE)
    options = fitting.Options(settings.LEAN_HEAD.get(), settings.PRECOMPUTE_REFERENCE.get())
    checked.warnings += traps.of_the_model(job, stages[0].config, on_ascend or device.upper() == '910B')
    limit, longest = stages[0].args.seq_length, fitting.longest_that_fits(stages, options, capacity)
    length, must_fit = _lengths_to_fit(checked)
    stages = fitting.with_length(stages, length)
    others = [] if longest >= length else fitting.alternatives(job, stages, options, comfortable, sandbox)
    needless = fitting.needless(job, stages, options, comfortable, sandbox) if longest >= length else []
    checkpoint = int(sum(stage.checkpoint for stage in stages) * job.world_size / len(stages))
    run = _run(checked, checkpoint)
    at_once = memory.tokens_in_a_micro_batch(stages[0].args) * stages[0].args.context_parallel_size
    if settings.BALANCE.get() and settings.BALANCE_TOKENS.get() > at_once:
        checked.warnings.append(f'{settings.BALANCE_TOKENS.name} allows larger micro-batches than this estimate has.')
    if comfortable < fitting.peak_of(stages, options) <= capacity:
        checked.warnings.append('Little memory is left, and the estimate can be a tenth too low.')
    return {
        **report,
        'ok': longest >= must_fit,
        'max_length': limit,
        'planned_length': length,
        'data': checked.data and checked.data.summary(),
        **run,
        'longest_that_fits': longest,
        'layout': job.layout(),
        'micro_batches': job.micro_batches,
        'tokens_in_a_micro_batch': int(memory.tokens_in_a_micro_batch(stages[0].args)),
        'device': {'name': device, 'bytes': capacity},
        'stages': [_stage_report(stage, index, options) for index, stage in enumerate(stages)],
        'host_bytes_a_node': memory.host_bytes_a_node(stages, job.nodes, job.ranks_per_node),
        'checkpoint_bytes': checkpoint,
        'needless': [{'flags': each.flags, 'peak': each.peak} for each in needless],
        'suggestions': _suggestions(stages, options),
        'alternatives': [vars(each) for each in others],
        'balance': _balance(checked, sandbox),
    }
