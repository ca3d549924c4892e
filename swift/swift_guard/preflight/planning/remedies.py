"""For a job that upstream refuses, find the flag that is responsible and its nearest valid values.

This file knows none of upstream's rules. It only proposes values, and a dry run shows whether upstream accepts each of
them. Start reading at `find_remedies`.
"""

import re
import typing
from collections.abc import Iterable
from typing import Any, NamedTuple

from swift_guard.preflight.job import CP, EP, ETP, FIRST, LAST, MAX_RANKS, PARALLEL_SIZES, PP, TP, VPP, Job
from swift_guard.preflight.planning import dry_run
from swift_guard.preflight.processes import Failure
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

MAX_REMEDIES = 4  # for one fault. A round of the search also builds this many jobs
MAX_VALUES_PER_DIRECTION = 6  # smaller values of a flag are one direction, and larger values are another
MAX_ROUNDS = 12

_LAYOUT_FLAGS = (*PARALLEL_SIZES.values(), FIRST, LAST, 'pipeline_model_parallel_layout')

# Phrases in upstream's errors and source that point to a flag without using its name, in the format of `_snake_case`.
_FLAGS_BY_PHRASE = {
    'num_layers_in_first_pipeline_stage': [FIRST],
    'num_layers_in_last_pipeline_stage': [LAST],
    'num_layers_should_be': [FIRST],
    'divisible_by_config_pipeline_model_parallel_size': [FIRST],
    'vp_size': [VPP],
    'tensor_parallel': [TP],
    'expert_parallel': [EP],
    'ep_size': [EP],
    'context_parallel': [CP],
    'expert_tensor_model_pipeline': [EP, ETP],
    'num_microbatches': ['global_batch_size'],
    'micro_batches': ['global_batch_size'],
    'lr_decay_iters': ['num_train_epochs'],
    'lr_warmup_steps': ['lr_warmup_iters', 'lr_warmup_fraction'],
    'max_lr': ['min_lr'],
}
# Other flags whose name is a single word, such as `model`, occur in too many messages to be a clue.
_TELLING_ONE_WORD_FLAGS = ('packing', 'streaming')


class Remedies(NamedTuple):
    changes: list[Json]  # each entry is one remedy: flags with their new values. The value None removes a flag
    make_job_valid: bool  # False if the job only gets past this refusal, and is then refused for another reason


def find_remedies(job: Job, failure: Failure, sandbox: Sandbox) -> Remedies:
    """Return changes of flags that avoid this failure, the most likely one first."""
    suspects_by_likelihood = [
        _flags_mentioned_in(failure.message, job),
        _flags_mentioned_in(failure.source_context, job),
        [name for name in _LAYOUT_FLAGS if job.flags.get(name) not in (None, 1)],
    ]
    tried_flags: set[str] = set()
    partial_changes: list[Json] = []
    for suspects in suspects_by_likelihood:
        flags = [name for name in dict.fromkeys(suspects) if name not in tried_flags]
        tried_flags.update(flags)
        remedies = _search(flags, job, failure, sandbox)
        if remedies.make_job_valid:
            return remedies
        if not partial_changes:
            partial_changes = remedies.changes
    return Remedies(partial_changes, make_job_valid=False)


def _snake_case(text: str) -> str:
    """Turn `Sequence parallelism` into `_sequence_parallel_`, so that a flag's name can be searched for in it."""
    text = text.lower().replace('parallelism', 'parallel')
    return '_' + re.sub(r'[^a-z0-9]+', '_', text) + '_'


def _flags_mentioned_in(text: str, job: Job) -> list[str]:
    """Return the flags that an error message or a piece of source code refers to."""
    words = _snake_case(text)
    flags = []
    for name in job.flag_fields:
        is_telling = '_' in name or name in _TELLING_ONE_WORD_FLAGS
        if is_telling and f'_{name}_' in words:
            flags.append(name)
    for phrase, names in _FLAGS_BY_PHRASE.items():
        if f'_{phrase}_' in words:
            flags += names
    return flags


class _Direction(NamedTuple):
    """Values to try for one flag, nearest to the job's value first. The search stops at the first valid one."""

    flag: str
    values: list[Any]


def _search(flags: list[str], job: Job, failure: Failure, sandbox: Sandbox) -> Remedies:
    """Try other values for each of these flags.

    Return the changes that make the job valid. If there are none, return one that at least gets past this failure.
    """
    layer_count = sandbox.layer_count()
    queue = []
    for flag in flags:
        for values in _propose_values(flag, job, layer_count):
            if values:
                queue.append(_Direction(flag, values[:MAX_VALUES_PER_DIRECTION]))

    valid_changes: list[Json] = []
    partial_changes: list[Json] = []
    for _ in range(MAX_ROUNDS):
        directions = queue[:MAX_REMEDIES]
        queue = queue[MAX_REMEDIES:]
        changes = [_with_valid_batch_size(job, {flag: values[0]}) for flag, values in directions]
        outcomes = dry_run.build_all([job.changed(**change) for change in changes], sandbox)

        for direction, change, outcome in zip(directions, changes, outcomes, strict=True):
            if not isinstance(outcome, Failure):
                valid_changes.append(change)
                continue
            if outcome.line_numbers > failure.line_numbers:  # the changed job got further before it failed
                partial_changes.append(change)
            if len(direction.values) > 1:
                queue.append(_Direction(direction.flag, direction.values[1:]))
        if not queue or len(valid_changes) >= MAX_REMEDIES:
            break

    if not valid_changes:
        return Remedies(partial_changes[:1], make_job_valid=False)

    def simplest_and_likeliest_first(change: Json) -> tuple[int, int]:
        changed_flags = list(change)
        return len(changed_flags), flags.index(changed_flags[0])

    return Remedies(sorted(valid_changes[:MAX_REMEDIES], key=simplest_and_likeliest_first), make_job_valid=True)


def _with_valid_batch_size(job: Job, change: Json) -> Json:
    """Add a new --global_batch_size to a change, if the new number of replicas does not divide the old batch size."""
    changed_job = job.changed(**change)
    batch_size = job['global_batch_size']
    multiple = max(1, changed_job['micro_batch_size']) * changed_job.data_parallel_size
    if changed_job.data_parallel_size == job.data_parallel_size or batch_size % multiple == 0:
        return change
    return {**change, 'global_batch_size': max(1, round(batch_size / multiple)) * multiple}


def _propose_values(flag: str, job: Job, layer_count: int) -> list[list[Any]]:
    """Return lists of values to try for a flag, each list with the nearest value first. None removes the flag."""
    value = job[flag]
    was_given = flag in job.flags

    if flag in (TP, PP, CP, EP, ETP, 'micro_batch_size'):
        if not was_given:
            return []
        total = job['global_batch_size'] if flag == 'micro_batch_size' else job.world_size
        divisors = [size for size in range(1, min(total, MAX_RANKS) + 1) if total % size == 0]
        return _smaller_and_larger(value, divisors)

    if flag == 'global_batch_size':
        return _propose_batch_sizes(job)

    if flag in (VPP, FIRST, LAST):
        return _propose_stage_sizes(flag, job, layer_count)

    if isinstance(value, bool):
        return [[not value]]
    if was_given:
        return [[None]]

    # The flag is not set, so the job may need it.
    flag_type = job.flag_fields[flag].type
    if typing.get_origin(flag_type) is typing.Literal:
        return [[choice for choice in typing.get_args(flag_type) if choice not in (value, None)]]
    if value is None and int in (flag_type, *typing.get_args(flag_type)):
        return [[1]]
    return []


def _propose_batch_sizes(job: Job) -> list[list[Any]]:
    """Return the values of --global_batch_size near the job's own that give each replica complete micro-batches."""
    batch_size = job['global_batch_size']
    multiple = max(1, job['micro_batch_size']) * job.data_parallel_size
    if job[VPP]:  # the interleaved schedule also wants the stages to divide the number of micro-batches
        multiple *= job[PP]

    factor = batch_size // multiple
    nearby_factors = range(max(1, factor - 2), max(1, factor) + 4)
    return _smaller_and_larger(batch_size, [multiple * nearby for nearby in nearby_factors])


def _propose_stage_sizes(flag: str, job: Job, layer_count: int) -> list[list[Any]]:
    """Return values for the number of virtual stages, or for the number of layers on the first or the last stage."""
    value = job[flag]
    if value is not None:
        smallest = 2 if flag == VPP else 1
        proposals = _smaller_and_larger(value, range(smallest, layer_count))
        if flag in job.flags:
            proposals.append([None])
        return proposals

    proposals = []
    if flag == FIRST and job[PP] > 1:
        # The stages do not divide the layers. Give the other stages equal shares, and the first stage the rest.
        even_share = layer_count // job[PP]
        for share in (even_share, even_share + 1):
            first_stage_layers = layer_count - share * (job[PP] - 1)
            if first_stage_layers > 0:
                proposals.append([first_stage_layers])
    return proposals


def _smaller_and_larger(value: int, candidates: Iterable[int]) -> list[list[Any]]:
    """Split candidates into those below `value` and those above it, each list with the nearest first."""
    ascending = sorted(candidates)
    smaller = [candidate for candidate in reversed(ascending) if candidate < value]
    larger = [candidate for candidate in ascending if candidate > value]
    return [smaller, larger]
