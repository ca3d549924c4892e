"""Find the flag behind a refusal, and its nearest legal values. This file only proposes: upstream judges each try."""

import re
import typing
from collections.abc import Iterable
from typing import Any

from swift_guard.preflight.forks import Failure
from swift_guard.preflight.job import CP, EP, ETP, FIRST, LAST, PP, SIZES, TP, VPP, Job
from swift_guard.preflight.planning import dry_run
from swift_guard.preflight.sandbox import Sandbox
from swift_guard.upstream import Json

Changes = list[Json]
MAX_REMEDIES, MAX_TRIES_EACH_WAY, MAX_ROUNDS = 4, 6, 12
_LAYOUT = (*SIZES.values(), FIRST, LAST, 'pipeline_model_parallel_layout')
# Upstream's words for a flag, where they are not its name.
_ALSO_CALLED = {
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


def _words(text: str) -> str:
    return '_' + re.sub(r'[^a-z0-9]+', '_', text.lower().replace('parallelism', 'parallel')) + '_'


def _named_in(text: str, job: Job) -> list[str]:
    words, flags = _words(text), job.pipeline.args_class.__dataclass_fields__
    named = [name for name in flags if f'_{name}_' in words and ('_' in name or name in ('packing', 'streaming'))]
    return [*named, *(name for word, names in _ALSO_CALLED.items() if f'_{word}_' in words for name in names)]


def _around(value: int, options: Iterable[int]) -> list[list[object]]:
    ordered = sorted(options)
    return [[each for each in reversed(ordered) if each < value], [each for each in ordered if each > value]]


def _proposals(name: str, job: Job, layers: int) -> list[list[Any]]:
    """Lists of values, each nearest first. None leaves the flag out."""
    value, leave_out = job[name], [[None]] if name in job.flags else []
    if name in (TP, PP, CP, EP, ETP, 'micro_batch_size'):
        whole = job['global_batch_size'] if name == 'micro_batch_size' else job.world_size
        divisors = [each for each in range(1, min(whole, 4096) + 1) if whole % each == 0]
        return _around(value, divisors) if name in job.flags else []
    if name == 'global_batch_size':
        step = max(1, job['micro_batch_size']) * job.data_parallel_size * (job[PP] if job[VPP] else 1)
        return _around(value, (step * each for each in range(max(1, value // step - 2), max(1, value // step) + 4)))
    if name == FIRST and value is None and job[PP] > 1:
        rests = (layers - each * (job[PP] - 1) for each in (layers // job[PP], layers // job[PP] + 1))
        return [[rest] for rest in rests if rest > 0]
    if name in (VPP, FIRST, LAST):
        return [*_around(value, range(2 if name == VPP else 1, layers)), *leave_out] if value is not None else []
    if isinstance(value, bool):
        return [[not value]]
    if name in job.flags:
        return leave_out
    kind = job.pipeline.args_class.__dataclass_fields__[name].type
    if typing.get_origin(kind) is typing.Literal:
        return [[choice for choice in typing.get_args(kind) if choice not in (value, None)]]
    return [[1]] if value is None and int in (kind, *typing.get_args(kind)) else []


def _with_a_batch_that_divides(job: Job, change: Json) -> Json:
    """Another layout has another number of replicas."""
    other, batch = job.changed(**change), job['global_batch_size']
    step = max(1, other['micro_batch_size']) * other.data_parallel_size
    if other.data_parallel_size == job.data_parallel_size or batch % step == 0:
        return change
    return {**change, 'global_batch_size': max(1, round(batch / step)) * step}


def _search(names: list[str], job: Job, failure: Failure, sandbox: Sandbox) -> tuple[Changes, Changes]:
    """The changes that make the job legal, and those that get it only past this refusal."""
    layers = sandbox.layer_count()
    open_lists = [(name, values[:MAX_TRIES_EACH_WAY]) for name in names for values in _proposals(name, job, layers)]
    legal: Changes = []
    further: Changes = []
    for _ in range(MAX_ROUNDS):
        open_lists = [(name, values) for name, values in open_lists if values]
        batch, open_lists = open_lists[:MAX_REMEDIES], open_lists[MAX_REMEDIES:]
        changes = [_with_a_batch_that_divides(job, {name: values.pop(0)}) for name, values in batch]
        outcomes = dry_run.stages_of([job.changed(**change) for change in changes], sandbox)
        for entry, change, outcome in zip(batch, changes, outcomes, strict=True):
            if not isinstance(outcome, Failure):
                legal.append(change)
                continue
            further += [change] if outcome.reached > failure.reached else []
            open_lists.append(entry)
        if not open_lists or len(legal) >= MAX_REMEDIES:
            break
    return legal[:MAX_REMEDIES], further[:1]


def remedies(job: Job, failure: Failure, sandbox: Sandbox) -> tuple[Changes, bool]:
    """The flags that upstream names are tried first. Also whether no fault is then left."""
    layout = [name for name in _LAYOUT if job.flags.get(name) not in (None, 1)]
    tried: set[str] = set()
    partial: Changes = []
    for suspects in (_named_in(failure.message, job), _named_in(failure.context, job), layout):
        names = [name for name in dict.fromkeys(suspects) if name not in tried]
        tried.update(names)
        legal, further = _search(names, job, failure, sandbox)
        if legal:
            return sorted(legal, key=lambda change: (len(change), names.index(next(iter(change))))), True
        partial = partial or further
    return partial, False
