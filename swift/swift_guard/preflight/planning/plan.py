"""Check a job, and put together the report of `swift-guard plan`.

`check_job` finds the flags that upstream refuses. `rehearse` and `verify` start with it too. `make_report` adds the
memory estimate and the suggestions.
"""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from swift_guard import settings
from swift_guard.checkpoints import space
from swift_guard.patching.versions import installed_version
from swift_guard.preflight import processes
from swift_guard.preflight.checks import NotChecked
from swift_guard.preflight.job import Job, format_flags
from swift_guard.preflight.planning import (
    alternatives,
    dry_run,
    gains,
    lengths,
    memory,
    option_states,
    pipeline_split,
    pitfalls,
    remedies,
)
from swift_guard.preflight.planning.inventory import Stage
from swift_guard.preflight.planning.memory import MemoryOptions
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import WEIGHT_FLAGS, Sandbox, for_portable_backend
from swift_guard.upstream import Json

MAX_FAULTS = 3  # in one report
SHORT_SAMPLE_TOKENS = 1024  # if the data was not read, a job must fit at least with samples of this length
_MIN_SUGGESTED_SAVING = 0.05  # an option is suggested if it saves more than this fraction of the peak memory

_MODEL_LIBRARIES = ('megatron-core', 'mcore-bridge', 'transformers')

# The flags that a minimal job keeps: they name the model, the method, the data and the output.
_MINIMAL_JOB_FLAGS = (
    'model',
    'model_type',
    'template',
    'torch_dtype',
    'dataset',
    'max_length',
    'truncation_strategy',
    'use_hf',
    'rlhf_type',
    'task_type',
    'num_labels',
    'problem_type',
    'output_dir',
    'add_version',
    'check_model',
    'report_to',
)


@dataclass
class Fault:
    """One error with which ms-swift or Megatron refuses the job. The field names are keys of the JSON report."""

    message: str
    remedies: list[Json] = field(default_factory=list)  # each is a change of flags that avoids the refusal


@dataclass
class CheckedJob:
    """The result of `check_job`."""

    job: Job  # the user's job, changed to run in the sandbox
    stages: list[Stage]  # empty if there are faults
    faults: list[Fault]
    warnings: list[str]
    data: lengths.Lengths | None  # None if the data was not read


def check_job(user_job: Job, sandbox: Sandbox, *, for_report: bool = False) -> CheckedJob:
    """Open the job's model and build its stages. Collect upstream's refusals and swift-guard's warnings.

    `for_report` adds what only the report of `plan` needs: the lengths of the data, and the fixes that matter.
    """
    warnings = list(pitfalls.command_warnings(user_job, sandbox.environment))
    job = sandbox.open_model(_without_missing_weights(user_job, warnings))

    data = lengths.measure(job, sandbox, warnings) if for_report else None
    if data:
        job = replace(job, samples_per_epoch=_samples_per_epoch(job, data, sandbox))

    removed_flags = for_portable_backend(job).removed_flags
    if removed_flags:
        warnings.append(
            f'The model was built without these flags, because they need native kernels: {removed_flags}. '
            'The real job still uses them.'
        )

    stages, faults = _build_or_find_faults(job, sandbox, find_fixes=for_report)
    if stages:
        warnings += stages[0].flag_warnings
        warnings += option_states.warnings(option_states.find(stages, data))
    return CheckedJob(job, [] if faults else stages, faults, warnings, data)


def minimal_job(job: Job) -> Job:
    """Return a job that trains the same model with the same method for one step on one rank, with no other flags.

    If the minimal job fails too, the user's other flags are not the cause.
    """
    flags = {name: job[name] for name in _MINIMAL_JOB_FLAGS if name in job.flags}
    flags.update(train_iters=1, global_batch_size=2, dataloader_num_workers=0)
    flags.update(padding_free=False, attention_backend='auto')  # every model supports these values
    return Job(job.command, flags)


def _without_missing_weights(job: Job, warnings: list[str]) -> Job:
    """Remove each flag that names weights that are not on this machine, and add a warning for it."""
    for flag in WEIGHT_FLAGS:
        paths = job[flag] if isinstance(job[flag], list) else [job[flag]]
        if not any(path and not os.path.isdir(path) for path in paths):
            continue
        warnings.append(
            f'{format_flags({flag: job[flag]})} is not on this machine, so the job was checked without it. '
            'Make sure that every node has it.'
        )
        job = job.without(flag)
        if 'adapter' in flag and job['tuner_type'] == 'full':
            job = job.changed(tuner_type='lora')  # ms-swift would do the same when it loads the adapter
    return job


def _samples_per_epoch(job: Job, data: lengths.Lengths, sandbox: Sandbox) -> int:
    """Return the number of samples in an epoch. With packing a sample is a pack, and packs are assumed to be full."""
    if job['packing']:
        tokens_per_pack = job['packing_length'] or sandbox.template(job).max_length
        return min(data.rows, math.ceil(data.tokens / tokens_per_pack))
    if not data.rows:
        return 0
    return data.rows + data.replaced


def _build_or_find_faults(job: Job, sandbox: Sandbox, find_fixes: bool) -> tuple[list[Stage], list[Fault]]:
    """Return the job's stages, if it can be built, and its faults.

    Upstream stops at its first refusal. So each later fault is found by applying a remedy for the fault before it.
    """
    faults: list[Fault] = []
    while True:
        outcome = dry_run.build(job, sandbox, find_fixes=find_fixes and not faults)
        if not isinstance(outcome, Failure):
            return outcome, faults

        if not faults:  # first make sure that the job's flags are the cause
            outcome.raise_if_package_is_missing()
            _require_buildable_model(job, sandbox)
        fixes = remedies.find_remedies(job, outcome, sandbox)
        faults.append(Fault(outcome.message, fixes.changes))
        if fixes.make_job_valid or not fixes.changes or len(faults) == MAX_FAULTS:
            return [], faults
        job = job.changed(**fixes.changes[0])


def _require_buildable_model(job: Job, sandbox: Sandbox) -> None:
    """Raise NotChecked if this machine cannot build the job's model even for the simplest SFT job."""
    sft_job = Job('sft', job.flags).without('rlhf_type', 'task_type', 'num_labels', 'problem_type')
    outcome = dry_run.build(minimal_job(sft_job).changed(dataset=['never/read']), sandbox)
    if isinstance(outcome, Failure):
        releases = ', '.join(f'{name} {installed_version(name)}' for name in _MODEL_LIBRARIES)
        raise NotChecked(
            f'A {job["model_type"]} model cannot be built on this machine, even with minimal flags: '
            f'{outcome.message.rstrip(".")}. It needs native kernels, or other releases than {releases}.'
        )


def make_report(user_job: Job, device_name: str, sandbox: Sandbox) -> Json:
    """Return the report of `swift-guard plan`. If `device_name` is empty, guess the device from the environment."""
    checked = check_job(user_job, sandbox, for_report=True)
    job = checked.job
    warnings = checked.warnings
    report: Json = {
        'ok': False,
        'nodes': job.nodes,
        'ranks_per_node': job.ranks_per_node,
        'faults': [vars(fault) for fault in checked.faults],
        'warnings': warnings,
    }
    if checked.faults:
        return report

    # Choose the device.
    on_ascend = pitfalls.sets_ascend_variable(sandbox.environment)
    if not device_name:
        device_name = '910B' if on_ascend else 'H200'
    device_bytes = settings.device_bytes(device_name)
    safe_bytes = int(device_bytes * memory.SAFE_FRACTION)
    warnings += pitfalls.model_warnings(job, checked.stages[0].config, on_ascend or device_name.upper() == '910B')

    # Adapt the estimate to the data.
    stages = checked.stages
    if checked.data and not checked.data.media:
        stages = memory.without_images(stages)
    states = option_states.find(stages, checked.data)
    options = option_states.memory_options(states)
    longest_that_fits = memory.longest_that_fits(stages, options, device_bytes)
    sample_lengths = _sample_lengths(checked)
    stages = memory.with_sequence_length(stages, sample_lengths.worst_case)

    # Look for flags that save memory or, if the job fits, for flags that save time.
    memory_savers = []
    time_savers = []
    peak_without_keeping = memory.peak_bytes(stages, replace(options, keep_bytes=0))
    if longest_that_fits >= sample_lengths.worst_case:
        time_savers = alternatives.find_unneeded_savings(job, stages, options, safe_bytes, sandbox)
    elif peak_without_keeping <= device_bytes:  # only the size in SWIFT_GUARD_KEEP_ACTIVATIONS is too large
        keep_what_fits = f'{settings.KEEP_ACTIVATIONS.name}=auto'
        memory_savers = [alternatives.Alternative({}, [keep_what_fits], peak_without_keeping)]
    else:
        memory_savers = alternatives.find_alternatives(job, stages, options, safe_bytes, sandbox)

    speed = _model_speed(checked, stages, states, device_bytes, sandbox)
    better_split = None
    if speed.head_fraction is not None and not memory_savers:
        better_split = pipeline_split.find_better_split(job, stages, speed.head_fraction, options, safe_bytes, sandbox)

    checkpoint_bytes = int(sum(stage.checkpoint_bytes for stage in stages) * job.world_size / len(stages))
    warnings += _small_data_warnings(checked)
    warnings += _keep_size_warnings(stages, options, safe_bytes, device_bytes)
    warnings += _estimate_warnings(stages, options, safe_bytes, device_bytes)
    return {
        **report,
        'ok': longest_that_fits >= sample_lengths.must_fit,
        'max_length': checked.stages[0].args.seq_length,
        'planned_length': sample_lengths.worst_case,
        'data': _data_report(checked.data, speed.report),
        **_steps_and_disk(checked, checkpoint_bytes),
        'longest_that_fits': longest_that_fits,
        'layout': job.layout(),
        'micro_batches': job.micro_batches,
        'tokens_in_a_micro_batch': int(memory.tokens_per_micro_batch(stages[0].args)),
        'device': {'name': device_name, 'bytes': device_bytes},
        'stages': [_stage_report(stage, index, options) for index, stage in enumerate(stages)],
        'host_bytes_a_node': memory.host_bytes_per_node(stages, job.nodes, job.ranks_per_node),
        'background_save_bytes': memory.background_save_bytes(stages, job.world_size),
        'checkpoint_bytes': checkpoint_bytes,
        'needless': [{'flags': saver.flags, 'peak': saver.peak} for saver in time_savers],
        'suggestions': _suggest_options(stages, options),
        'alternatives': [vars(saver) for saver in memory_savers],
        'balance': _balance_report(speed.report),
        'speed': speed.report,
        'pipeline_split': better_split,
        'fixes': stages[0].fixes,
    }


class _SampleLengths(NamedTuple):
    """Two sample lengths in tokens: the one for the memory estimate, and the one that must fit in memory."""

    worst_case: int  # in the largest micro-batch that can occur. The memory is estimated for this length
    must_fit: int  # in a micro-batch that is sure to occur. If this length does not fit, the job has a fault


def _sample_lengths(checked: CheckedJob) -> _SampleLengths:
    """Return the job's worst-case sample length, and the sample length that must fit in memory."""
    args = checked.stages[0].args
    if args.packing:  # packs are full
        return _SampleLengths(worst_case=args.seq_length, must_fit=args.seq_length)
    if not checked.data:
        return _SampleLengths(worst_case=args.seq_length, must_fit=min(args.seq_length, SHORT_SAMPLE_TOKENS))

    longest = min(args.seq_length, checked.data.longest)
    if not args.padding_free:  # the other sequences of its micro-batch are padded to the longest one
        return _SampleLengths(worst_case=longest, must_fit=longest)

    # Without padding, the other sequences of its micro-batch may be very short.
    sequences = args.micro_batch_size
    if args.rlhf_type in ('dpo', 'rm'):
        sequences *= 2
    return _SampleLengths(worst_case=longest, must_fit=math.ceil(longest / sequences))


def _small_data_warnings(checked: CheckedJob) -> list[str]:
    """Warn if the data has fewer samples than one step needs."""
    samples = checked.job.samples_per_epoch
    batch_size = checked.stages[0].args.global_batch_size
    if samples is None or samples >= batch_size:
        return []
    return [
        f'The data has only {samples:,} samples, so each step with --global_batch_size {batch_size} repeats some of '
        'them. Add data, or lower the batch size.'
    ]


def _keep_size_warnings(stages: list[Stage], options: MemoryOptions, safe_bytes: int, device_bytes: int) -> list[str]:
    """Warn if the size in SWIFT_GUARD_KEEP_ACTIVATIONS takes a stage past the device's memory."""
    spare_sizes = []
    for index, stage in enumerate(stages):
        bytes_by_part = memory.peak_bytes_by_part(stage, index, options)
        if bytes_by_part['kept'] and sum(bytes_by_part.values()) > device_bytes:
            spare_sizes.append(memory.spare_bytes(stage, index, options, safe_bytes))
    if not spare_sizes:
        return []

    spare_gib = min(spare_sizes) // memory.GIB
    remedy = 'No memory is spare, so set it to auto or off.'
    if spare_gib:
        remedy = f'Lower it to {spare_gib}GiB, or set it to auto.'
    return [
        f'{settings.KEEP_ACTIVATIONS.as_set()} does not fit: with the kept activations, the job needs about '
        f'{memory.peak_bytes(stages, options) / memory.GIB:,.1f} of {device_bytes / memory.GIB:,.1f} GiB. {remedy}'
    ]


def _estimate_warnings(stages: list[Stage], options: MemoryOptions, safe_bytes: int, device_bytes: int) -> list[str]:
    """Warn if the job may run out of memory although the estimate says that it fits."""
    warnings = []
    args = stages[0].args
    micro_batch_tokens = memory.tokens_per_micro_batch(args) * args.context_parallel_size  # over all CP ranks
    if settings.BALANCE.get() and settings.BALANCE_TOKENS.get() > micro_batch_tokens:
        warnings.append(
            f'{settings.BALANCE_TOKENS.name}={settings.BALANCE_TOKENS.get()} allows larger micro-batches than the '
            f'{micro_batch_tokens:,.0f} tokens that this estimate assumes. The job may need more memory than is shown. '
            f'To stay within the estimate, lower {settings.BALANCE_TOKENS.name} to {micro_batch_tokens:.0f}.'
        )
    if safe_bytes < memory.peak_bytes(stages, options) <= device_bytes:
        warnings.append(
            f'The job needs more than {memory.SAFE_FRACTION:.0%} of the device memory, and the estimate can be 10% too '
            'low. Try a few steps before a long run.'
        )
    return warnings


def _steps_and_disk(checked: CheckedJob, checkpoint_bytes: int) -> Json:
    """Return the number of steps, and the most disk space that the job's checkpoints take at one time.

    Both are unknown if the job's length is given in epochs and the data was not read.
    """
    args = checked.stages[0].args
    if checked.job.samples_per_epoch is None and args.num_train_epochs and not args.streaming:
        return {'steps': None, 'disk_bytes': None}

    checkpoint_count = math.ceil(args.train_iters / (args.save_steps or args.train_iters))
    if args.save_total_limit:
        # A new checkpoint is written before the oldest one is deleted.
        checkpoint_count = min(checkpoint_count, args.save_total_limit + 1)
    ranks_per_stage = checked.job.world_size / len(checked.stages)
    optional_bytes = sum(stage.optional_checkpoint_bytes for stage in checked.stages) * ranks_per_stage
    disk_bytes = space.bytes_of_checkpoints(args, checkpoint_count, checkpoint_bytes, optional_bytes)
    return {'steps': args.train_iters, 'disk_bytes': int(disk_bytes)}


def _stage_report(stage: Stage, stage_index: int, options: MemoryOptions) -> Json:
    """Return one entry of the report's `stages`."""
    bytes_by_part = memory.peak_bytes_by_part(stage, stage_index, options)
    return {
        'layers': [layer.number for layer in stage.layers],
        'also': stage.other_parts,
        'bytes': bytes_by_part,
        'peak': sum(bytes_by_part.values()),
        'host_optimizer_bytes': stage.host_optimizer_bytes,
    }


def _suggest_options(stages: list[Stage], options: MemoryOptions) -> list[Json]:
    """Return each of swift-guard's memory options that is off and would save enough, with the bytes that it saves."""
    peak = memory.peak_bytes(stages, options)
    suggestions = []
    for with_one_more in (replace(options, lean_head=True), replace(options, precomputed_reference=True)):
        saved_bytes = peak - memory.peak_bytes(stages, with_one_more)
        if saved_bytes > _MIN_SUGGESTED_SAVING * peak:
            suggestions.append({'variable': with_one_more.variables_beyond(options)[0], 'saves': saved_bytes})
    return suggestions


def _model_speed(
    checked: CheckedJob, stages: list[Stage], states: option_states.States, device_bytes: int, sandbox: Sandbox
) -> gains.Estimate:
    """Model what the speed options gain. If that fails, the job has no fault, and the report only lacks the figures.

    Unlike `checked.stages`, `stages` are adapted to the data.
    """
    if not checked.data:
        return gains.without_figures(states, 'the data was not read')
    max_length = checked.stages[0].args.seq_length
    estimate = partial(gains.estimate, stages, checked.data, states, device_bytes, max_length)
    (outcome,) = processes.run([estimate], sandbox.log)
    if isinstance(outcome, Failure):
        return gains.without_figures(states, f'the model failed with "{outcome.message}"')
    return outcome


def _data_report(data: lengths.Lengths | None, speed_report: Json) -> Json | None:
    """Return the report's `data`. Its distinct tokens are known only if the job shares prefixes."""
    if not data:
        return None
    sharing = speed_report['options'][settings.SHARE_PREFIX.name]
    distinct_tokens = None
    if sharing['on'] and sharing['speedup'] is not None:
        distinct_tokens = round(data.tokens * (1 - sharing['repeated_share']))
    return {**data.summary(), 'distinct_tokens': distinct_tokens}


def _balance_report(speed_report: Json) -> Json | None:
    """Return the modelled speedup from balancing, or None if the job cannot be balanced or has too little data."""
    balancing = speed_report['options'][settings.BALANCE.name]
    if balancing['speedup'] is None:
        return None
    return {'on': balancing['on'], 'speedup': balancing['speedup']}
